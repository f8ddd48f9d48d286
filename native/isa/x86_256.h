// Loads, stores and arithmetic on 256-bit x86 registers. isa/portable.cpp says what each must do.
#pragma once

#include <immintrin.h>

#include "isa/x86_gather.h"
#include "kernels/prelude.h"

namespace stoker {
namespace {

using FloatRegister = float __attribute__((vector_size(32)));
using IntRegister = int32_t __attribute__((vector_size(32)));

namespace isa {

INLINE __m128i load_8_bytes(const void* in) { return _mm_loadl_epi64(static_cast<const __m128i*>(in)); }
INLINE __m128i load_16_bytes(const void* in) { return _mm_loadu_si128(static_cast<const __m128i*>(in)); }
INLINE __m256i broadcast_four(const void* in) { return _mm256_castps_si256(_mm256_set1_ps(read<float>(in))); }
INLINE __m256i add_pairs(__m256i shorts) { return _mm256_madd_epi16(shorts, _mm256_set1_epi16(1)); }

INLINE FloatRegister broadcast(float value) { return _mm256_set1_ps(value); }
INLINE FloatRegister fma(FloatRegister a, FloatRegister b, FloatRegister c) { return _mm256_fmadd_ps(a, b, c); }
INLINE IntRegister load_u8(const uint8_t* in) { return IntRegister(_mm256_cvtepu8_epi32(load_8_bytes(in))); }
INLINE IntRegister load_i8(const uint8_t* in) { return IntRegister(_mm256_cvtepi8_epi32(load_8_bytes(in))); }
INLINE IntRegister load_u16(const uint8_t* in) { return IntRegister(_mm256_cvtepu16_epi32(load_16_bytes(in))); }
INLINE FloatRegister load_f16(const uint8_t* in) { return _mm256_cvtph_ps(load_16_bytes(in)); }
INLINE FloatRegister load_f8(const uint8_t* in) {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_8_bytes(in)), 7);
  return _mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(int16_t(0xbf80))));
}
INLINE void store_f16(FloatRegister value, uint8_t* out) {
  write(out, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void store_i8(IntRegister value, int8_t* out) {
  const __m256i ints = __m256i(value);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(out), _mm_packs_epi16(shorts, shorts));
}
INLINE IntRegister look_up(const int8_t* table, IntRegister indices) {
  return IntRegister(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(table)), __m256i(indices)));
}
template <class Index>
INLINE IntRegister gather(const uint8_t* table, const uint8_t* indices) {
  return IntRegister(gather_eight<Index>(table, indices));
}

}  // namespace isa
}  // namespace
}  // namespace stoker
