// AVX2 with FMA and F16C: x86 processors since 2013.
#include "isa/x86_256.h"

namespace stoker {
namespace {

constexpr int kIntegerTile = 4, kWidenedTile = 4, kFloatTile = 6;

namespace isa {

INLINE int32_t start_of(uint32_t low, uint32_t high) { return (-8 * low & 0xffff) | -8 * high << 16; }

// Narrow codes are summed in 16 bits. The sums may wrap on the way, but a whole group's fits. Codes with a bias of
// 64 are too large for that, but need no transfer of their signs, as wide ones do.
template <int Bias, bool Wide>
struct Dot {
  __m256i sum;

  INLINE void start(const QuantizedStrip& strip, int part) {
    sum = Bias ? broadcast_four(strip.starts + part) : _mm256_setzero_si256();
    if constexpr (Bias == 1) sum = _mm256_srai_epi16(sum, 3);
    if constexpr (Bias == 4) sum = _mm256_srai_epi16(sum, 1);
    if constexpr (Bias == 64) sum = _mm256_madd_epi16(sum, _mm256_set1_epi16(8));
    if constexpr (Bias == 16 || Bias == 32) sum = _mm256_slli_epi16(sum, Bias / 16);
  }

  INLINE void add(IntRegister codes, const int8_t* four) {
    const __m256i weights = __m256i(codes), inputs = broadcast_four(four);
    if constexpr (Wide)
      sum = _mm256_add_epi32(
          sum, add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights))));
    else if constexpr (Bias == 64)
      sum = _mm256_add_epi32(sum, add_pairs(_mm256_maddubs_epi16(weights, inputs)));
    else
      sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(weights, inputs));
    // Left alone, GCC regroups the additions and spills every product.
    asm("" : "+x"(sum));
  }

  INLINE IntRegister total() const { return IntRegister(Wide || Bias == 64 ? sum : add_pairs(sum)); }
};

}  // namespace isa
}  // namespace
}  // namespace stoker

#include "kernels/table.h"

namespace stoker {
extern constexpr Kernels kAvx2Kernels = make_table("avx2");
}
