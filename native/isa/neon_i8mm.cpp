// NEON with int8 matrix products: Apple's M2, Graviton 3, Grace, and what came after.
#include "isa/neon.h"

#define PAIRED_TILE

namespace stoker {
namespace {
namespace isa {

// The dot products of two tokens and a register's four rows. Each half is [token][2 rows].
template <int Bias>
struct Pairs {
  int32x4_t low = vdupq_n_s32(0), high = vdupq_n_s32(0);

  // From two steps of four rows to two rows of eight columns each, without the bias.
  static INLINE void arrange(IntRegister& first, IntRegister& second) {
    const int32x4x2_t rows = vzipq_s32(int32x4_t(first), int32x4_t(second));
    first = IntRegister(vsubq_s8(int8x16_t(rows.val[0]), vdupq_n_s8(Bias)));
    second = IntRegister(vsubq_s8(int8x16_t(rows.val[1]), vdupq_n_s8(Bias)));
  }
  INLINE void add(IntRegister low_rows, IntRegister high_rows, const int8_t* first, const int8_t* second) {
    const int8x16_t inputs = vcombine_s8(vld1_s8(first), vld1_s8(second));
    low = vmmlaq_s32(low, inputs, int8x16_t(low_rows)), high = vmmlaq_s32(high, inputs, int8x16_t(high_rows));
  }
  INLINE IntRegister total(int token) const {
    return IntRegister(token ? vzip2q_s64(int64x2_t(low), int64x2_t(high))
                             : vzip1q_s64(int64x2_t(low), int64x2_t(high)));
  }
};

}  // namespace isa
}  // namespace
}  // namespace stoker

#include "kernels/table.h"

namespace stoker {
extern constexpr Kernels kNeonI8mmKernels = make_table("neon_i8mm");
}
