// The widened tile of processors that multiply two tokens by two rows at once, over eight columns. Their file in isa/
// defines PAIRED_TILE and `isa::Pairs`.
#pragma once

#include "kernels/integer_panel.h"

namespace stoker {
namespace {

#ifdef PAIRED_TILE
constexpr bool kPairedTile = true;
#else
constexpr bool kPairedTile = false;
namespace isa {
template <int Bias>
struct Pairs;
}
#endif

// In each two steps of a widened run, the first gets half of every register's rows, and the second the other half.
template <Layout L>
__attribute__((noinline)) void pair_steps(uint8_t* run, int strips) {
  for (; strips > 0; strips--, run += L.block_bytes()) UNROLL for (int step = 0; step < 8; step += 2) {
      uint8_t* at = run + L.header_bytes() + step * kVectorBytes;
      Ints first = load_ints(at), second = load_ints(at + kVectorBytes);
      UNROLL for (int i = 0; i < kParts; i++) isa::Pairs<L.bias>::arrange(first.parts[i], second.parts[i]);
      store(first, at), store(second, at + kVectorBytes);
    }
}

// An odd token is paired with itself.
template <Layout L, int Tokens>
INLINE void add_paired_strip(const uint8_t* header, const uint8_t* codes, const QuantizedStrip* const* rows,
                             float* __restrict sums) {
  constexpr int kGroups = kStrip / L.group, kSteps = L.group / 4;
  UNROLL for (int part = 0; part < kGroups; part++) {
    isa::Pairs<L.bias> dots[(Tokens + 1) / 2][kParts];
    UNROLL for (int step = part * kSteps; step < (part + 1) * kSteps; step += 2) {
      const Ints low = load_ints(codes + step * kVectorBytes), high = load_ints(codes + (step + 1) * kVectorBytes);
      UNROLL for (int t = 0; t < Tokens; t += 2) {
        const int8_t *first = rows[t]->values + 4 * step, *second = rows[lesser(t + 1, Tokens - 1)]->values + 4 * step;
        UNROLL for (int i = 0; i < kParts; i++) dots[t / 2][i].add(low.parts[i], high.parts[i], first, second);
      }
    }
    const GroupScales scales = read_scales<L>(header, part);
    UNROLL for (int t = 0; t < Tokens; t++) add_group<L>(EACH(dots[t / 2][i].total(t % 2)), scales, *rows[t],
                                                         kGroups == 1 ? 0 : 1 + part, sums + t * kLanes);
  }
}

}  // namespace
}  // namespace stoker
