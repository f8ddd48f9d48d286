#include "weights/quantize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "half.h"

namespace stoker {
namespace {

// Stores `scale` as fp16, and returns the inverse of what was stored.
float store_scale(float scale, uint8_t* out) {
  const uint16_t half = float_to_half(scale);
  std::memcpy(out, &half, 2);
  return half & 0x7fff ? 1 / half_to_float(half) : 0;
}

int nearest(float value, float low, float high) {
  return int(std::min(high, std::max(low, value)) + 0x1.8p23f - 0x1.8p23f);
}

float extreme(const float* values) {
  const auto [low, high] = std::minmax_element(values, values + 32);
  return -*low > *high ? *low : *high;
}

void q8_0(const float* values, const float*, uint8_t* out) {
  const float inverse = store_scale(std::abs(extreme(values)) / 127, out);
  for (int i = 0; i < 32; i++) out[2 + i] = uint8_t(nearest(values[i] * inverse, -127, 127));
}

void q4_0(const float* values, const float*, uint8_t* out) {
  const float inverse = store_scale(extreme(values) / -8, out);
  for (int i = 0; i < 16; i++)
    out[2 + i] =
        uint8_t((nearest(values[i] * inverse, -8, 7) + 8) | (nearest(values[16 + i] * inverse, -8, 7) + 8) << 4);
}

constexpr Quantizer kQuantizers[] = {{"Q8_0", 32, 34, q8_0}, {"Q4_0", 32, 18, q4_0}};

}  // namespace

const Quantizer& find_quantizer(const std::string& format) {
  for (const Quantizer& quantizer : kQuantizers)
    if (format == quantizer.format) return quantizer;
  throw std::invalid_argument("nothing quantises to " + format);
}

}  // namespace stoker
