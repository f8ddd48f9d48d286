// Integer weights times int8 activations. Each group's sum is exact, and groups are added in order, so a token's
// result is the same in every tile.
#pragma once

#include "kernels/integer_panel.h"
#include "kernels/paired_tile.h"

namespace stoker {
namespace {

// Grid and ternary layouts have a tile only for one token, which keeps the build short. More share the widened tiles.
template <Layout L>
constexpr bool kOneTile = L.entry || L.bias == 1;
// From here it pays to unpack the weights once, rather than once a tile.
template <Layout L>
constexpr int kWidenFromTokens = kOneTile<L> ? 2 : kStreamedTokens + 1;
// A widened run of this many strips stays in a 32 KiB first-level cache.
constexpr int kWidenStrips = 32;

// Adds one strip's products to `sums`.
template <Layout L, int Tokens>
INLINE void add_strip(const uint8_t* header, const uint8_t* codes, int group, const QuantizedStrip* const* rows,
                      float* __restrict sums) {
  constexpr int kGroups = kStrip / L.group, kSteps = L.group / 4;
  repeat<kGroups>([&](auto part) INLINED {
    constexpr int kSum = kGroups == 1 ? 0 : 1 + part;
    isa::Dot<L.bias, L.wide> dots[Tokens][kParts];
    UNROLL for (int t = 0; t < Tokens; t++) {
      UNROLL for (int i = 0; i < kParts; i++) dots[t][i].start(*rows[t], kSum);
    }
    repeat<kSteps>([&](auto within) INLINED {
      constexpr int kStep = decltype(part)::value * kSteps + within;
      const Ints weights = read_step<L, kStep>(header, codes, group);
      UNROLL for (int t = 0; t < Tokens; t++) {
        UNROLL for (int i = 0; i < kParts; i++) dots[t][i].add(weights.parts[i], rows[t]->values + 4 * kStep);
      }
    });
    const GroupScales scales = read_scales<L>(header, group + part);
    UNROLL for (int t = 0; t < Tokens; t++)
        add_group<L>(EACH(dots[t][i].total()), scales, *rows[t], kSum, sums + t * kLanes);
  });
}

template <Layout L, int Tokens>
__attribute__((noinline)) void integer_tile(Panels panels, int first_strip, const void* const* inputs,
                                            float* __restrict sums, int sums_stride) {
  constexpr int kStripBytes = L.block_bytes() / (L.block / kStrip);
  const QuantizedStrip* rows[Tokens];
  UNROLL for (int t = 0; t < Tokens; t++) rows[t] = static_cast<const QuantizedStrip*>(inputs[t]) + first_strip;

  const auto add = [&](const uint8_t* header, const uint8_t* codes, int group, int strip) INLINED {
    if constexpr (L.scales == Scales::kFloat && kPairedTile) {
      add_paired_strip<L, Tokens>(header, codes, rows, sums);
    } else if constexpr (L.scales == Scales::kFloat) {
      add_strip<L, Tokens>(header, codes, group, rows, sums);
    } else {
      const uint8_t* ahead = panels.first + strip * kStripBytes + panels.ahead;
      float* out = sums;
      _Pragma("GCC unroll 1") for (size_t p = 0, at = 0; p < size_t(panels.count); p++, at += panels.stride) {
        UNROLL for (int line = 0; line < kStripBytes; line += 64) __builtin_prefetch(ahead + at + line);
        // Or GCC would load the activations before this loop, and spill them all.
        if constexpr (Tokens > 1) UNROLL for (int t = 0; t < Tokens; t++) rows[t] = anew(rows[t]);
        add_strip<L, Tokens>(header + at, codes + at, group, rows, out);
        out += sums_stride;
      }
    }
    UNROLL for (int t = 0; t < Tokens; t++) rows[t]++;
  };
  each_strip<L>(panels.first, panels.columns / kStrip, add);
}

// One token's tile for a grid layout. Sharing `add_strip` makes GCC spill registers in the other layouts' tiles.
template <Layout L>
void grid_tile(const Panels& panels, const QuantizedStrip* inputs, float* __restrict sums) {
  constexpr int kStrips = L.block / kStrip, kStripBytes = L.block_bytes() / kStrips;
  constexpr int kGroups = kStrip / L.group, kSteps = L.group / 4;
  const Panels own = panels;
  const auto add = [&](int block, int place) INLINED {
    const int strip = block * kStrips + place;
    const QuantizedStrip& input = inputs[strip];
    _Pragma("GCC unroll 1") for (int p = 0; p < own.count; p++) {
      const uint8_t* panel = own.first + p * own.stride;
      const uint8_t* header = panel + block * L.block_bytes();
      UNROLL for (int line = 0; line < kStripBytes; line += 64)
          __builtin_prefetch(panel + strip * kStripBytes + own.ahead + line);
      with_grid_codes<L>(header, place, own.grid, [&](auto read) INLINED {
        repeat<kGroups>([&](auto part) INLINED {
          isa::Dot<L.bias, L.wide> dots[kParts];
          UNROLL for (int i = 0; i < kParts; i++) dots[i].start(input, kGroups == 1 ? 0 : 1 + part);
          repeat<kSteps>([&](auto within) INLINED {
            constexpr int kStep = decltype(part)::value * kSteps + within;
            Ints weights = read(Constant<kStep>{});
            UNROLL for (int i = 0; i < kParts; i++) dots[i].add(weights.parts[i], input.values + 4 * kStep);
          });
          const Floats scale = read_scales<L>(header, place * kGroups + part).scale * splat(input.scale);
          store(fma(to_floats(EACH(dots[i].total())), scale, load(sums + p * kLanes)), sums + p * kLanes);
        });
      });
    }
  };
  // Two loops, so that each is compiled for one kind of strip.
  for (int block = 0; block < own.columns / L.block; block++) {
    if constexpr (L.plain_strips > 0) {
      _Pragma("GCC unroll 1") for (int place = 0; place < L.plain_strips; place++) add(block, place);
    }
    _Pragma("GCC unroll 1") for (int place = L.plain_strips; place < kStrips; place++) add(block, place);
  }
}

template <Layout L>
INLINE void multiply_widened(const uint8_t* panel, const uint8_t* grid, int strips, const void* const* inputs,
                             int tokens, float* sums) {
  alignas(64) uint8_t wide[widened(L).panel_bytes(kWidenStrips * kStrip)];
  for (int first_strip = 0; first_strip < strips; first_strip += kWidenStrips) {
    const int run = lesser(kWidenStrips, strips - first_strip);
    const int run_bytes = int(L.panel_bytes(run * kStrip)), share = run_bytes * lesser(kWidenedTile, tokens) / tokens;
    widen<L>(panel, grid, run, wide);
    if constexpr (kPairedTile) pair_steps<widened(L)>(wide, run);
    panel += run_bytes;
    const uint8_t* ahead = panel;
    in_tiles<kWidenedTile>(tokens, [&](auto size, int first) INLINED {
      // Each tile fetches its share of the next run.
      for (const uint8_t* end = ahead + share; ahead < end; ahead += 64) __builtin_prefetch(ahead, 0, 2);
      integer_tile<widened(L), size>({wide, 0, 1, run * kStrip}, first_strip, inputs + first, sums + first * kLanes, 0);
    });
  }
}

template <Layout L>
void multiply_integers(const Panels& panels, const void* const* inputs, int tokens, float* sums) {
  for (int i = 0; i < panels.count * tokens; i++) store(splat(0), sums + i * kLanes);
  if constexpr (L.entry) {
    if (tokens == 1) return grid_tile<L>(panels, static_cast<const QuantizedStrip*>(inputs[0]), sums);
  } else if (tokens < kWidenFromTokens<L>) {
    return in_tiles<(kOneTile<L> ? 1 : kIntegerTile)>(tokens, [&](auto size, int first) INLINED {
      integer_tile<L, size>(panels, 0, inputs + first, sums + first * kLanes, tokens * kLanes);
    });
  }
  for (int p = 0; p < panels.count; p++)
    multiply_widened<L>(panels.first + p * panels.stride, panels.grid, panels.columns / kStrip, inputs, tokens,
                        sums + p * tokens * kLanes);
}

void quantize(const float* in, int size, QuantizedStrip* out) {
  for (const float* end = in + size; in < end; in += kStrip, out++) {
    const Floats halves[2] = {load(in), load(in + kLanes)};
    const float largest = max_lanes(max(abs(halves[0]), abs(halves[1])));
    const float scale = out->scale = int8_scale(largest, sum_lanes(halves[0] + halves[1]));
    uint32_t pairs[3][2];
    UNROLL for (int half = 0; half < 2; half++) {
      const Ints values = round_times(halves[half], int8_inverse(largest));
      store_i8(values, out->values + half * kLanes);
      const auto four = fold_to_four<FourInts>(values, [](auto a, auto b) INLINED { return a + b; });
      pairs[1 + half][0] = uint32_t(four[0]) + four[1], pairs[1 + half][1] = uint32_t(four[2]) + four[3];
    }
    UNROLL for (int pair = 0; pair < 2; pair++) pairs[0][pair] = pairs[1][pair] + pairs[2][pair];
    UNROLL for (int sum = 0; sum < 3; sum++) {
      out->sums[sum] = scale * float(int32_t(pairs[sum][0] + pairs[sum][1]));
      out->starts[sum] = isa::start_of(pairs[sum][0], pairs[sum][1]);
    }
  }
}

}  // namespace
}  // namespace stoker
