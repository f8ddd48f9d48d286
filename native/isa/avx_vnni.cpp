// AVX-VNNI without AVX-512: Intel's desktops and laptops since 2021.
#include "isa/x86_256.h"

namespace stoker {
namespace {

constexpr int kIntegerTile = 4, kWidenedTile = 6, kFloatTile = 6;

namespace isa {

INLINE IntRegister add_four_products(IntRegister sum, IntRegister codes, IntRegister inputs) {
  return IntRegister(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(inputs)));
}

}  // namespace isa
}  // namespace
}  // namespace stoker

#include "isa/vnni.h"
#include "kernels/table.h"

namespace stoker {
extern constexpr Kernels kAvxVnniKernels = make_table("avx_vnni");
}
