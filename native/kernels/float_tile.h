// Float weights times float activations: one fused multiply-add for each column, in order.
#pragma once

#include "kernels/lanes.h"

namespace stoker {
namespace {

template <Element E>
constexpr int kColumnBytes = kLanes * (E == Element::kF32                            ? 4
                                       : E == Element::kF8 || E == Element::kInteger ? 1
                                                                                     : 2);

template <Element E>
INLINE Floats load_column(const uint8_t* in, Floats f8_scale) {
  if constexpr (E == Element::kF32) return load(in);
  if constexpr (E == Element::kF16) return load_f16(in);
  if constexpr (E == Element::kBF16) return load_bf16(in);
  if constexpr (E == Element::kInteger) return to_floats(load_i8(in));
  return load_f8_over_256(in) * f8_scale;
}

// sums[t] += the panel's columns times rows[t][first...], prefetching `ahead` bytes further on.
template <Element E, int Tokens>
INLINE void accumulate(Floats (&sums)[Tokens], const uint8_t* panel, int columns, const float* const* rows, int first,
                       ptrdiff_t ahead, Floats f8_scale = {}) {
  constexpr int kRun = 4;
  const auto add_column = [&](size_t column) INLINED {
    const Floats weights = load_column<E>(panel + column * kColumnBytes<E>, f8_scale);
    UNROLL for (int t = 0; t < Tokens; t++) sums[t] = fma(weights, splat((rows[t] + first)[column]), sums[t]);
  };
  size_t column = 0;
  for (; column + kRun <= size_t(columns); column += kRun) {
    UNROLL for (int line = 0; line < kRun * kColumnBytes<E>; line += 64)
        __builtin_prefetch(panel + column * kColumnBytes<E> + ahead + line);
    UNROLL for (int i = 0; i < kRun; i++) add_column(column + i);
  }
  for (; column < size_t(columns); column++) add_column(column);
}

// Calls body(columns' data, first column, column count, scale for FP8) for each run under one scale.
template <Layout L, class Body>
INLINE void each_float_run(const uint8_t* panel, int columns, Body body) {
  if constexpr (L.block == 1)
    body(panel, 0, columns, splat(256));
  else
    for (int first = 0; first < columns; first += L.block, panel += L.block_bytes())
      body(panel + L.header_bytes(), first, L.block, load(panel) * 256.f);
}

template <Layout L, int Tokens>
__attribute__((noinline)) void float_tile(const uint8_t* panel, int columns, const void* const* inputs, float* out) {
  Floats sums[Tokens];
  const float* rows[Tokens];
  UNROLL for (int t = 0; t < Tokens; t++) sums[t] = splat(0), rows[t] = static_cast<const float*>(inputs[t]);
  each_float_run<L>(panel, columns, [&](const uint8_t* run, int first, int count, Floats scale) INLINED {
    accumulate<L.element>(sums, run, count, rows, first, 2048, scale);
  });
  UNROLL for (int t = 0; t < Tokens; t++) store(sums[t], out + t * kLanes);
}

template <Layout L>
void multiply_floats(const uint8_t* panel, int columns, const void* const* inputs, int tokens, float* sums) {
  in_tiles<kFloatTile>(tokens, [&](auto size, int first) INLINED {
    float_tile<L, size>(panel, columns, inputs + first, sums + first * kLanes);
  });
}

template <Layout L>
void decode_float_row(const uint8_t* panel, int columns, int row, float* out) {
  each_float_run<L>(panel, columns, [&](const uint8_t* run, int first, int count, Floats scale) INLINED {
    for (int column = 0; column < count; column++) {
      float lanes[kLanes];
      store(load_column<L.element>(run + size_t(column) * kColumnBytes<L.element>, scale), lanes);
      out[first + column] = lanes[row];
    }
  });
}

}  // namespace
}  // namespace stoker
