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

// The variance is taken about the mean, in a second pass, so that a large mean costs no precision.
void layer_norm(const float* in, const float* weight, const float* bias, int size, float epsilon, float* out) {
  Floats sum = splat(0), squares = splat(0);
  for (int i = 0; i < size; i += kLanes) sum = sum + load_up_to(in + i, size - i);
  const float mean = sum_lanes(sum) / float(size);
  for (int i = 0; i < size; i += kLanes) {
    const Floats centred = load_up_to(in + i, size - i, mean) - mean;
    squares = fma(centred, centred, squares);
  }
  const float scale = 1.f / __builtin_sqrtf(sum_lanes(squares) / float(size) + epsilon);
  for (int i = 0; i < size; i += kLanes) {
    const Floats normed = (load_up_to(in + i, size - i) - mean) * scale;
    store_up_to(fma(normed, load_up_to(weight + i, size - i), load_up_to(bias + i, size - i)), size - i, out + i);
  }
}

// x times the normal distribution's function, whose tail is Abramowitz and Stegun's 26.2.17: within 7.5e-8.
INLINE Floats gelu(Floats x) {
  const Floats size = abs(x), t = splat(1.f) / fma(size, splat(0.2316419f), splat(1.f));
  Floats series = fma(splat(1.330274429f), t, splat(-1.821255978f));
  series = fma(series, t, splat(1.781477937f));
  series = fma(series, t, splat(-0.356563782f));
  series = fma(series, t, splat(0.319381530f));
  return fma(series * t * (size * -0.39894228f), exp(x * x * -0.5f), max(splat(0), x));
}

// limit * tanh(x / limit). Near zero it takes the series, where the sigmoid's difference would lose digits.
INLINE Floats soft_cap(Floats x, float limit) {
  const Floats t = x * (1 / limit), square = t * t, far = fma(sigmoid(t * 2.f), splat(2 * limit), splat(-limit));
  Floats series = fma(splat(62.f / 2835), square, splat(-17.f / 315));
  series = fma(series, square, splat(2.f / 15));
  series = fma(series, square, splat(-1.f / 3));
  const Floats near = fma(series * square, x, x);
  return EACH(square.parts[i] < 0.0625f ? near.parts[i] : far.parts[i]);
}

INLINE Floats signed_sqrt(Floats x) {
  float lanes[kLanes];
  store(x, lanes);
  for (float& lane : lanes)
    if (lane != 0) lane = __builtin_copysignf(__builtin_sqrtf(greater(1e-6f, __builtin_fabsf(lane))), lane);
  return load(lanes);
}

// Calls body(function), so that the choice is made outside the body's loop.
template <class Body>
INLINE void with_activation(Gating gating, Body body) {
  switch (gating.activation) {
    case Activation::kSilu:
      return body([](Floats x) INLINED { return x * sigmoid(x); });
    case Activation::kGeluTanh:
      return body([](Floats x) INLINED { return x * sigmoid(fma(x * x * 0.044715f, x, x) * 1.59576912f); });
    case Activation::kSigmoid:
      return body([](Floats x) INLINED { return sigmoid(x); });
    case Activation::kGelu:
      return body([](Floats x) INLINED { return gelu(x); });
    case Activation::kRelu:
      return body([](Floats x) INLINED { return max(splat(0), x); });
    case Activation::kIdentity:
      return body([](Floats x) INLINED { return x; });
    case Activation::kTanh:
      return body([&](Floats x) INLINED { return soft_cap(x, gating.limit); });
    case Activation::kSignedSqrt:
      return body([](Floats x) INLINED { return signed_sqrt(x); });
    case Activation::kClampedSwiglu:
    case Activation::kCappedSwiglu:
      return;
  }
}

void activate(Gating linear, const float* in, int size, float* out) {
  with_activation(linear, [&](auto function) INLINED {
    for (int i = 0; i < size; i += kLanes) store_up_to(function(load_up_to(in + i, size - i)), size - i, out + i);
  });
}

void gate(Gating gating, const float* gates, const float* ups, int size, float* out) {
  const float limit = gating.limit;
  const auto apply = [&](auto join) INLINED {
    for (int i = 0; i < size; i += kLanes)
      store_up_to(join(load_up_to(gates + i, size - i), load_up_to(ups + i, size - i)), size - i, out + i);
  };
  if (gating.activation == Activation::kCappedSwiglu)
    return apply([&](Floats x, Floats up)
                     INLINED { return soft_cap(x, limit) * sigmoid(x) * soft_cap(up, gating.up_limit); });
  if (gating.activation == Activation::kClampedSwiglu)
    return apply([&](Floats x, Floats up) INLINED {
      x = min(splat(limit), x);
      return x * sigmoid(x * 1.702f) * (min(splat(limit), max(splat(-limit), up)) + 1.f);
    });
  with_activation(gating,
                  [&](auto function) INLINED { apply([&](Floats x, Floats up) INLINED { return function(x) * up; }); });
}

float row_dot(const float* a, const float* b, int size) {
  Floats sum = splat(0);
  for (int i = 0; i < size; i += kLanes) sum = fma(load_up_to(a + i, size - i), load_up_to(b + i, size - i), sum);
  return sum_lanes(sum);
}

void weighted_sum(const float* const* rows, const float* weights, int count, int size, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    Floats sum = splat(0);
    for (int row = 0; row < count; row++) sum = fma(load_up_to(rows[row] + i, size - i), splat(weights[row]), sum);
    store_up_to(sum, size - i, out + i);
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
