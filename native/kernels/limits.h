// Loops that do nothing but multiply, or read: the limits that real kernels are judged against.
#pragma once

#include "kernels/lanes.h"

namespace stoker {
namespace {

// Enough independent sums to hide their latency, and few enough to stay in registers.
constexpr int kPeakSums = kParts == 1 ? 12 : 6;
constexpr int kPeakSteps = 8;

template <class T>
INLINE void keep(T value) {
  asm volatile("" : : "m"(value));
}

int64_t float_peak(int rounds) {
  static const float kInputs[kLanes] = {};
  Floats sums[kPeakSums] = {};
  const Floats weights = load(anew(kInputs));
  for (int round = 0; round < rounds; round++) {
    const float* inputs = anew(kInputs);
    UNROLL for (int t = 0; t < kPeakSums; t++) sums[t] = fma(weights, splat(inputs[t]), sums[t]);
  }
  UNROLL for (int t = 0; t < kPeakSums; t++) keep(sums[t]);
  return int64_t(rounds) * kPeakSums * kLanes;
}

int64_t integer_peak(int rounds) {
  static const int8_t kInputs[kVectorBytes * kWidenedTile] = {};
  isa::Dot<0, false> dots[kWidenedTile][kParts] = {};
  const Ints codes = load_ints(reinterpret_cast<const uint8_t*>(anew(kInputs)));
  for (int round = 0; round < rounds; round++) {
    const int8_t* inputs = anew(kInputs);
    UNROLL for (int step = 0; step < kPeakSteps; step++) {
      UNROLL for (int t = 0; t < kWidenedTile; t++) {
        UNROLL for (int i = 0; i < kParts; i++) dots[t][i].add(codes.parts[i], inputs + 4 * (t * kPeakSteps + step));
      }
    }
  }
  UNROLL for (int t = 0; t < kWidenedTile; t++) keep(EACH(dots[t][i].total()));
  return int64_t(rounds) * kPeakSteps * kWidenedTile * kLanes * 4;
}

int64_t stream(const uint8_t* in, size_t bytes, int streams) {
  constexpr size_t kTurn = 2 * kVectorBytes;
  const size_t part = bytes / streams / kTurn * kTurn;
  Ints seen = {};
  for (size_t at = 0; at < part; at += kTurn)
    for (int i = 0; i < streams; i++)
      seen = seen | load_ints(in + i * part + at) | load_ints(in + i * part + at + kVectorBytes);
  keep(seen);
  return part * streams;
}

}  // namespace
}  // namespace stoker
