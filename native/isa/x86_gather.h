// Eight look-ups in a table of words. The gather instruction is slower on AMD's processors, and several times slower
// on those of Intel's whose microcode guards against Downfall.
#pragma once

#include <immintrin.h>

#include "kernels/prelude.h"

namespace stoker {
namespace {
namespace isa {

template <class Index>
INLINE __m256i gather_eight(const uint8_t* table, const uint8_t* indices) {
  const auto word = [&](int i) INLINED {
    return _mm256_set1_ps(read<float>(table + 4 * size_t(read<Index>(indices + 4 * i))));
  };
  const auto two = [&](int i) INLINED { return _mm256_blend_ps(word(i), word(i + 1), 0xaa); };
  const auto four = [&](int i) INLINED { return _mm256_blend_ps(two(i), two(i + 2), 0xcc); };
  return _mm256_castps_si256(_mm256_blend_ps(four(0), four(4), 0xf0));
}

}  // namespace isa
}  // namespace
}  // namespace stoker
