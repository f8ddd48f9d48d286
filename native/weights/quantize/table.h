// One row for each format that can be written.
#pragma once

#include "weights/quantize.h"
#include "weights/quantize/affine.h"
#include "weights/quantize/symmetric.h"

namespace stoker {
namespace {

template <int Size>
void transpose(const float* const* blocks, Floats* out) {
  for (int i = 0; i < Size; i++) {
    Floats column;
    for (int lane = 0; lane < kLanes; lane++) column[lane] = blocks[lane][i];
    out[i] = column;
  }
}

template <int Size, int Bytes, auto Round>
void round_blocks(const float* values, const float* importance, size_t row_blocks, size_t blocks, uint8_t* out) {
  for (size_t first = 0; first < blocks; first += kLanes) {
    const float *own_values[kLanes], *own_importance[kLanes];
    Output output;
    for (int lane = 0; lane < kLanes; lane++) {
      const size_t block = first + lane < blocks ? first + lane : first;  // Spare lanes repeat the first.
      own_values[lane] = values + block * Size, output.blocks[lane] = out + block * Bytes;
      if (importance) own_importance[lane] = importance + block % row_blocks * Size;
    }
    Floats lanes[Size], weights[Size];
    transpose<Size>(own_values, lanes);
    if (importance)
      transpose<Size>(own_importance, weights);
    else
      for (Floats& weight : weights) weight = all(1);
    Round(lanes, weights, output);
  }
}

template <int Size, int Bytes, auto Round>
constexpr Quantizer quantizer(const char* format) {
  return {format, Size, Bytes, round_blocks<Size, Bytes, Round>};
}

constexpr Quantizer kQuantizers[] = {
    quantizer<32, 34, q8_0>("Q8_0"),   quantizer<32, 22, q_0<5>>("Q5_0"),   quantizer<32, 18, q_0<4>>("Q4_0"),
    quantizer<256, 210, q6_k>("Q6_K"), quantizer<256, 176, q_k<5>>("Q5_K"), quantizer<256, 144, q_k<4>>("Q4_K"),
    quantizer<64, 36, nvfp4>("NVFP4"),
};

}  // namespace
}  // namespace stoker
