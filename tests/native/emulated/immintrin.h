// Stands for the compiler's header on a processor with only AVX2: SIMDe computes the newer instructions.
#pragma once

#pragma GCC system_header
#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// Inlined into every tile, these would take minutes to compile.
#define OUT_OF_LINE(name, Vector) \
  __attribute__((noinline)) inline Vector called##name(Vector a, Vector b, Vector c) { return simde##name(a, b, c); }
OUT_OF_LINE(_mm256_dpbusd_epi32, simde__m256i)
OUT_OF_LINE(_mm512_dpbusd_epi32, simde__m512i)
OUT_OF_LINE(_mm512_fmadd_ps, simde__m512)
#undef _mm512_dpbusd_epi32
#undef _mm512_fmadd_ps
#define _mm256_dpbusd_avx_epi32 called_mm256_dpbusd_epi32
#define _mm512_dpbusd_epi32 called_mm512_dpbusd_epi32
#define _mm512_fmadd_ps called_mm512_fmadd_ps

// SIMDe 0.7 lacks these conversions. Each is its 256-bit form, twice.
namespace halves {
template <class Whole, class Half>
struct Pair {
  Half low, high;
  Whole whole() const { return __builtin_bit_cast(Whole, *this); }
};
template <class Half, class Whole>
Pair<Whole, Half> split(Whole whole) {
  return __builtin_bit_cast(Pair<Whole, Half>, whole);
}
}  // namespace halves

#undef _mm512_cvtps_ph
#define BY_HALVES(Out, OutHalf, convert, low, high) (halves::Pair<Out, OutHalf>{convert(low), convert(high)}.whole())
#define FROM_BYTES(convert, x) BY_HALVES(simde__m512i, __m256i, convert, x, _mm_srli_si128(x, 8))
#define FROM_SHORTS(Out, OutHalf, convert, x) \
  BY_HALVES(Out, OutHalf, convert, _mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1))
#define TO_F16(x) _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)

#define _mm512_cvtepu8_epi32(x) FROM_BYTES(_mm256_cvtepu8_epi32, x)
#define _mm512_cvtepi8_epi32(x) FROM_BYTES(_mm256_cvtepi8_epi32, x)
#define _mm512_cvtepu16_epi32(x) FROM_SHORTS(simde__m512i, __m256i, _mm256_cvtepu16_epi32, x)
#define _mm512_cvtph_ps(x) FROM_SHORTS(simde__m512, __m256, _mm256_cvtph_ps, x)
#define _mm512_cvtps_ph(x, rounding) \
  BY_HALVES(__m256i, __m128i, TO_F16, halves::split<__m256>(x).low, halves::split<__m256>(x).high)
