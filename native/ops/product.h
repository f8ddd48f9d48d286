// Matrix products: several at once, shared over the threads in one parallel phase.
#pragma once

#include "step.h"
#include "weights/matrix.h"

namespace stoker {

// Pointers to rows of activations, in the forms that the layouts to be met need.
struct Inputs {
  const void** floats = nullptr;
  const void** quantized = nullptr;

  const void* const* rows_for(const Matrix& matrix) const {
    return kLayouts[matrix.layout].integer() ? quantized : floats;
  }
  Inputs from(int first) const { return {floats + first, quantized ? quantized + first : nullptr}; }
};

Inputs prepare_inputs(const Step& step, const float* data, int rows, int width, bool quantize);

inline bool is_integer(const Matrix& matrix) { return kLayouts[matrix.layout].integer(); }

// out = weights * inputs, or, with `up`, activation(weights * inputs) * (up * inputs).
struct Product {
  Weights weights, up = {};
  Gating gating = {};
  Inputs inputs;
  int tokens;
  float* out;                           // [token][weights' rows]
  const float* input_scales = nullptr;  // One for each token.
  int out_stride = 0;                   // If `out` is some columns of wider rows.
};

void multiply(const Step& step, std::span<const Product> products);

}  // namespace stoker
