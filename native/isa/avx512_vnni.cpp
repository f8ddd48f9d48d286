// AVX-512 with VNNI: Intel's servers since 2019, and AMD's processors since 2022. A panel's 16 rows are one register.
#if !defined(__clang__)  // GCC 12 warns of its own header's undefined registers.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#include "isa/x86_gather.h"
#include "kernels/prelude.h"

namespace stoker {
namespace {

using FloatRegister = float __attribute__((vector_size(64)));
using IntRegister = int32_t __attribute__((vector_size(64)));
constexpr int kIntegerTile = 8, kWidenedTile = 8, kFloatTile = 8;

namespace isa {

INLINE __m128i load_16_bytes(const void* in) { return read<__m128i>(in); }

INLINE FloatRegister broadcast(float value) { return _mm512_set1_ps(value); }
INLINE FloatRegister fma(FloatRegister a, FloatRegister b, FloatRegister c) { return _mm512_fmadd_ps(a, b, c); }
INLINE IntRegister load_u8(const uint8_t* in) { return IntRegister(_mm512_cvtepu8_epi32(load_16_bytes(in))); }
INLINE IntRegister load_i8(const uint8_t* in) { return IntRegister(_mm512_cvtepi8_epi32(load_16_bytes(in))); }
INLINE IntRegister load_u16(const uint8_t* in) { return IntRegister(_mm512_cvtepu16_epi32(read<__m256i>(in))); }
INLINE FloatRegister load_f16(const uint8_t* in) { return _mm512_cvtph_ps(read<__m256i>(in)); }
INLINE FloatRegister load_f8(const uint8_t* in) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16_bytes(in)), 7);
  return _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(int16_t(0xbf80))));
}
INLINE void store_f16(FloatRegister value, uint8_t* out) {
  write(out, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void store_i8(IntRegister value, int8_t* out) { write(out, _mm512_cvtsepi32_epi8(__m512i(value))); }
INLINE IntRegister look_up(const int8_t* table, IntRegister indices) {
  return IntRegister(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_16_bytes(table)), __m512i(indices)));
}
template <class Index>
INLINE IntRegister gather(const uint8_t* table, const uint8_t* indices) {
  const __m256i low = gather_eight<Index>(table, indices), high = gather_eight<Index>(table, indices + 32);
  return IntRegister(_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1));
}
INLINE IntRegister add_four_products(IntRegister sum, IntRegister codes, IntRegister inputs) {
  return IntRegister(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(inputs)));
}

}  // namespace isa
}  // namespace
}  // namespace stoker

#include "isa/vnni.h"
#include "kernels/table.h"

namespace stoker {
extern constexpr Kernels kAvx512VnniKernels = make_table("avx512_vnni");
}
