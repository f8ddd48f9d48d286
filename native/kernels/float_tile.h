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

// Calls body(data, first column, column count) for each run under one scale.
template <Layout L, class Body>
INLINE void each_float_run(const uint8_t* panel, int columns, Body body) {
  const int count = L.block == 1 ? columns : L.block;
  for (int first = 0; first < columns; first += count, panel += L.block_bytes()) body(panel, first, count);
}

template <Layout L>
INLINE Floats f8_scale_of(const uint8_t* run) {
  return L.block == 1 ? splat(256) : load(run) * 256.f;
}

template <Layout L, int Tokens>
__attribute__((noinline)) void float_tile(Panels panels, const void* const* inputs, float* out, int out_stride) {
  constexpr int kTurnColumns = 512 / kColumnBytes<L.element>;
  const float* rows[Tokens];
  UNROLL for (int t = 0; t < Tokens; t++) rows[t] = static_cast<const float*>(inputs[t]);
  each_float_run<L>(panels.first, panels.columns, [&](const uint8_t* run, int first, int count) INLINED {
    const int turn = panels.count == 1 ? count : kTurnColumns;
    for (int column = 0; column < count; column += turn)
      for (int p = 0; p < panels.count; p++) {
        const uint8_t* own = run + p * panels.stride;
        Floats sums[Tokens];
        UNROLL for (int t = 0; t < Tokens; t++) sums[t] = load(out + p * out_stride + t * kLanes);
        accumulate<L.element>(sums, own + L.header_bytes() + size_t(column) * kColumnBytes<L.element>,
                              lesser(turn, count - column), rows, first + column, panels.ahead, f8_scale_of<L>(own));
        UNROLL for (int t = 0; t < Tokens; t++) store(sums[t], out + p * out_stride + t * kLanes);
      }
  });
}

template <Layout L>
void multiply_floats(const Panels& panels, const void* const* inputs, int tokens, float* sums) {
  for (int i = 0; i < panels.count * tokens; i++) store(splat(0), sums + i * kLanes);
  in_tiles<kFloatTile>(tokens, [&](auto size, int first) INLINED {
    float_tile<L, size>(panels, inputs + first, sums + first * kLanes, tokens * kLanes);
  });
}

template <Layout L>
void decode_float_row(const uint8_t* panel, const uint8_t*, int columns, int row, float* out) {
  each_float_run<L>(panel, columns, [&](const uint8_t* run, int first, int count) INLINED {
    for (int column = 0; column < count; column++) {
      float lanes[kLanes];
      store(load_column<L.element>(run + L.header_bytes() + size_t(column) * kColumnBytes<L.element>,
                                   f8_scale_of<L>(run)),
            lanes);
      out[first + column] = lanes[row];
    }
  });
}

}  // namespace
}  // namespace stoker
