// The short convolution, the gated delta rule and Mamba2's scan, a token at a time, so that chunking changes no bit.
#pragma once

#include "kernels/lanes.h"

namespace stoker {
namespace {

void convolve(const float* const* inputs, const float* const* taps, int width, const float* bias, bool silu, int size,
              float* out) {
  for (int i = 0; i < size; i += kLanes) {
    Floats sum = bias ? load_up_to(bias + i, size - i) : splat(0);
    for (int tap = 0; tap < width; tap++)
      sum = fma(load_up_to(inputs[tap] + i, size - i), load_up_to(taps[tap] + i, size - i), sum);
    store_up_to(silu ? sum * sigmoid(sum) : sum, size - i, out + i);
  }
}

// `state` is [key size][32]. One pass over it updates it, reads the output, and recalls the next token's key.
void delta_rule(const DeltaRun& run, float* __restrict state) {
  constexpr int kWide = kDeltaColumns / kLanes;
  Floats recalled[kWide] = {};
  for (int row = 0; row < run.key_size; row++) {
    __builtin_prefetch(state + (row + 16) * kDeltaColumns),
        __builtin_prefetch(state + (row + 16) * kDeltaColumns + kLanes);
    UNROLL for (int i = 0; i < kWide; i++) recalled[i] =
        fma(load(state + row * kDeltaColumns + i * kLanes), splat(run.keys[row]), recalled[i]);
  }
  for (int t = 0; t < run.tokens; t++) {
    const float *query = run.queries + t * run.key_stride, *key = run.keys + t * run.key_stride;
    const float* next_key = t + 1 < run.tokens ? key + run.key_stride : key;
    const float decay = run.gates[2 * t], beta = run.gates[2 * t + 1];
    Floats change[kWide], out[kWide] = {};
    UNROLL for (int i = 0; i < kWide; i++) {
      change[i] = (load(run.values + t * run.value_stride + i * kLanes) - recalled[i] * decay) * beta;
      recalled[i] = splat(0);
    }
    for (int row = 0; row < run.key_size; row++) {
      UNROLL for (int i = 0; i < kWide; i++) {
        float* at = state + row * kDeltaColumns + i * kLanes;
        const Floats updated = fma(change[i], splat(key[row]), load(at) * decay);
        store(updated, at);
        out[i] = fma(updated, splat(query[row]), out[i]);
        recalled[i] = fma(updated, splat(next_key[row]), recalled[i]);
      }
    }
    UNROLL for (int i = 0; i < kWide; i++) store(out[i], run.out + t * run.value_stride + i * kLanes);
  }
}

// `state` is [key size][16]. Even and odd rows have a sum each, so that neither waits for the other.
void selective_scan(const DeltaRun& run, float skip, float* __restrict state) {
  for (int t = 0; t < run.tokens; t++) {
    const float *query = run.queries + t * run.key_stride, *key = run.keys + t * run.key_stride;
    const Floats value = load(run.values + t * run.value_stride), change = value * run.gates[2 * t + 1];
    const float decay = run.gates[2 * t];
    Floats out[2] = {value * skip, splat(0)};
    for (int row = 0; row < run.key_size; row += 2) {
      UNROLL for (int i = 0; i < 2; i++) {
        float* at = state + (row + i) * kScanColumns;
        __builtin_prefetch(at + 32 * kScanColumns);
        const Floats updated = fma(change, splat(key[row + i]), load(at) * decay);
        store(updated, at);
        out[i] = fma(updated, splat(query[row + i]), out[i]);
      }
    }
    store(out[0] + out[1], run.out + t * run.value_stride);
  }
}

}  // namespace
}  // namespace stoker
