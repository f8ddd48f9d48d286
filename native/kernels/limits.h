// Loops that do nothing but multiply, or read: the limits that real kernels are judged against.
#pragma once

#include "kernels/lanes.h"

namespace stoker {
namespace {

// Enough independent sums to hide their latency, and few enough to stay in registers.
constexpr int kPeakSums = kParts == 1 ? 12 : 6;

template <class T>
INLINE void keep(const T& value) {
  asm volatile("" : : "r"(&value) : "memory");
}

int64_t float_peak(int rounds) {
  float inputs[kLanes] = {};
  Floats sums[kPeakSums] = {};
  keep(inputs);
  const Floats weights = load(inputs);
  for (int round = 0; round < rounds; round++) {
    keep(inputs);
    UNROLL for (int t = 0; t < kPeakSums; t++) sums[t] = fma(weights, splat(inputs[t]), sums[t]);
  }
  UNROLL for (int t = 0; t < kPeakSums; t++) keep(Floats(sums[t]));
  return int64_t(rounds) * kPeakSums * kLanes;
}

int64_t integer_peak(int rounds) {
  QuantizedStrip inputs[kPeakSums] = {};
  isa::Dot<0, false> dots[kPeakSums][kParts] = {};
  keep(inputs);
  const Ints codes = load_ints(reinterpret_cast<const uint8_t*>(inputs));
  for (int round = 0; round < rounds; round++) {
    keep(inputs);
    UNROLL for (int t = 0; t < kPeakSums; t++) {
      UNROLL for (int i = 0; i < kParts; i++) dots[t][i].add(codes.parts[i], inputs[t].values);
    }
  }
  UNROLL for (int t = 0; t < kPeakSums; t++) keep(EACH(dots[t][i].total()));
  return int64_t(rounds) * kPeakSums * kLanes * 4;
}

// Several streams keep more reads in flight than one.
int64_t stream(const uint8_t* in, size_t bytes) {
  constexpr int kStreams = 4;
  const size_t part = bytes / kStreams / kVectorBytes * kVectorBytes;
  Ints seen = {};
  for (size_t at = 0; at < part; at += kVectorBytes)
    UNROLL for (int i = 0; i < kStreams; i++) seen = seen | load_ints(in + i * part + at);
  keep(Ints(seen));
  return part * kStreams;
}

}  // namespace
}  // namespace stoker
