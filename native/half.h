// IEEE binary16, with no help from the processor.
#pragma once

#include <bit>
#include <cstdint>

namespace stoker {

inline float half_to_float(uint16_t half) {
  const uint32_t magnitude = half & 0x7fff;
  float value = std::bit_cast<float>((magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23));
  if (magnitude < 0x400) value = float(magnitude) * 0x1p-24f;
  return half & 0x8000 ? -value : value;
}

// Rounds to nearest, ties to even.
inline uint16_t float_to_half(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= 0x47800000) return sign | 0x7c00;
  // Adding 0.5 leaves a subnormal's rounded mantissa in the lowest bits.
  if (magnitude < 0x38800000) return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) & 0x7ff);
  return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

}  // namespace stoker
