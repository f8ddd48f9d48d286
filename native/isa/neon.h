// Loads, stores and arithmetic on Arm's registers. isa/portable.cpp says what each must do.
#pragma once

#include <arm_neon.h>

#include "kernels/prelude.h"

namespace stoker {
namespace {

using FloatRegister = float __attribute__((vector_size(16)));
using IntRegister = int32_t __attribute__((vector_size(16)));
constexpr int kIntegerTile = 4, kWidenedTile = 4, kFloatTile = 5;

namespace isa {

INLINE int8x8_t load_four_bytes(const void* in) { return vreinterpret_s8_s32(vdup_n_s32(read<int32_t>(in))); }
INLINE int16x4_t load_as_shorts(const uint8_t* in) { return vget_low_s16(vmovl_s8(load_four_bytes(in))); }

INLINE FloatRegister broadcast(float value) { return FloatRegister(vdupq_n_f32(value)); }
INLINE FloatRegister fma(FloatRegister a, FloatRegister b, FloatRegister c) {
  return FloatRegister(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
INLINE IntRegister load_u8(const uint8_t* in) {
  return IntRegister(vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_s8(load_four_bytes(in))))));
}
INLINE IntRegister load_i8(const uint8_t* in) { return IntRegister(vmovl_s16(load_as_shorts(in))); }
INLINE IntRegister load_u16(const uint8_t* in) { return IntRegister(vmovl_u16(read<uint16x4_t>(in))); }
INLINE FloatRegister load_f16(const uint8_t* in) { return FloatRegister(vcvt_f32_f16(read<float16x4_t>(in))); }
INLINE FloatRegister load_f8(const uint8_t* in) {
  const int16x4_t bits = vand_s16(vshl_n_s16(load_as_shorts(in), 7), vdup_n_s16(int16_t(0xbf80)));
  return FloatRegister(vcvt_f32_f16(vreinterpret_f16_s16(bits)));
}
INLINE void store_f16(FloatRegister value, uint8_t* out) { write(out, vcvt_f16_f32(float32x4_t(value))); }
INLINE void store_i8(IntRegister value, int8_t* out) {
  const int16x4_t shorts = vmovn_s32(int32x4_t(value));
  write(out, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}
INLINE IntRegister look_up(const int8_t* table, IntRegister indices) {
  return IntRegister(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(indices)));
}
template <class Index>
INLINE IntRegister gather(const uint8_t* table, const uint8_t* indices) {
  const auto word = [&](int i) INLINED { return read<int32_t>(table + 4 * size_t(read<Index>(indices + 4 * i))); };
  return IntRegister{word(0), word(1), word(2), word(3)};
}

INLINE int32_t start_of(uint32_t, uint32_t) { return 0; }

// Both sides are signed, so the bias comes off the codes, once for all the tokens of a tile.
template <int Bias, bool Wide>
struct Dot {
  int32x4_t sum;

  INLINE void start(const QuantizedStrip&, int) { sum = vdupq_n_s32(0); }
  INLINE void add(IntRegister codes, const int8_t* four) {
    const int8x16_t inputs = vreinterpretq_s8_s32(vdupq_n_s32(read<int32_t>(four)));
    sum = vdotq_s32(sum, vsubq_s8(int8x16_t(codes), vdupq_n_s8(Bias)), inputs);
  }
  INLINE IntRegister total() const { return IntRegister(sum); }
};

}  // namespace isa
}  // namespace
}  // namespace stoker
