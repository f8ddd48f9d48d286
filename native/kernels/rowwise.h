// Norms, activations and softmax pieces, on one row of any length.
#pragma once

#include "kernels/lanes.h"

namespace stoker {
namespace {

void rms_norm(const float* in, const float* weight, int size, float epsilon, float* out) {
  Floats squares = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    const Floats lanes = load_up_to(in + i, size - i);
    squares = fma(lanes, lanes, squares);
  }
  const float scale = 1.f / __builtin_sqrtf(sum_lanes(squares) / float(size) + epsilon);
  for (int i = 0; i < size; i += kLanes)
    store_up_to(load_up_to(in + i, size - i) * scale * load_up_to(weight + i, size - i), size - i, out + i);
}

void gate(Activation activation, float limit, const float* gates, const float* ups, int size, float* out) {
  const auto apply = [&](auto join) INLINED {
    for (int i = 0; i < size; i += kLanes)
      store_up_to(join(load_up_to(gates + i, size - i), load_up_to(ups + i, size - i)), size - i, out + i);
  };
  switch (activation) {
    case Activation::kSilu:
      return apply([](Floats x, Floats up) INLINED { return x * sigmoid(x) * up; });
    case Activation::kGeluTanh:
      return apply([](Floats x, Floats up)
                       INLINED { return x * sigmoid(fma(x * x * 0.044715f, x, x) * 1.59576912f) * up; });
    case Activation::kSigmoid:
      return apply([](Floats x, Floats up) INLINED { return sigmoid(x) * up; });
    case Activation::kClampedSwiglu:
      return apply([&](Floats x, Floats up) INLINED {
        x = min(splat(limit), x);
        return x * sigmoid(x * 1.702f) * (min(splat(limit), max(splat(-limit), up)) + 1.f);
      });
  }
}

// NaN if any input is.
float row_max(const float* in, int size) {
  Floats largest = splat(-kInfinity);
  Ints unordered = {};
  for (int at = 0; at < size; at += kLanes) {
    const Floats lanes = load_up_to(in + at, size - at, -kInfinity);
    largest = max(lanes, largest);
    unordered = unordered | EACH(lanes.parts[i] != lanes.parts[i]);
  }
  return max_lanes(largest) + sum_lanes(as_floats(unordered));
}

float row_exp(const float* in, int size, float shift, float scale, float* out) {
  Floats sum = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    const Floats lanes = exp((load_up_to(in + i, size - i, -kInfinity) - shift) * scale);
    store_up_to(lanes, size - i, out + i);
    sum = sum + lanes;
  }
  return sum_lanes(sum);
}

}  // namespace
}  // namespace stoker
