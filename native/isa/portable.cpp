// The reference: plain loops, for any processor. Every other instruction set must give the same bits.
#include "half.h"
#include "kernels/prelude.h"

namespace stoker {
namespace {

using FloatRegister = float __attribute__((vector_size(16)));
using IntRegister = int32_t __attribute__((vector_size(16)));
constexpr int kIntegerTile = 1, kWidenedTile = 1, kFloatTile = 1;

template <class Register, class Lane>
INLINE Register each_lane(Lane lane) {
  return Register{lane(0), lane(1), lane(2), lane(3)};
}

namespace isa {

INLINE FloatRegister broadcast(float value) { return FloatRegister{value, value, value, value}; }
INLINE FloatRegister fma(FloatRegister a, FloatRegister b, FloatRegister c) {
  return each_lane<FloatRegister>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}
INLINE IntRegister load_u8(const uint8_t* in) {
  return each_lane<IntRegister>([&](int i) { return int32_t(in[i]); });
}
INLINE IntRegister load_i8(const uint8_t* in) {
  return each_lane<IntRegister>([&](int i) { return int32_t(int8_t(in[i])); });
}
INLINE IntRegister load_u16(const uint8_t* in) {
  return each_lane<IntRegister>([&](int i) { return int32_t(read<uint16_t>(in + 2 * i)); });
}
INLINE FloatRegister load_f16(const uint8_t* in) {
  return each_lane<FloatRegister>([&](int i) { return half_to_float(read<uint16_t>(in + 2 * i)); });
}
// An E4M3 value over 256: its bits, moved into a binary16.
INLINE FloatRegister load_f8(const uint8_t* in) {
  return each_lane<FloatRegister>([&](int i) { return half_to_float((in[i] & 0x80) << 8 | (in[i] & 0x7f) << 7); });
}
INLINE void store_f16(FloatRegister value, uint8_t* out) {
  for (int i = 0; i < 4; i++) write(out + 2 * i, float_to_half(value[i]));
}
INLINE void store_i8(IntRegister value, int8_t* out) {
  for (int i = 0; i < 4; i++) out[i] = int8_t(value[i]);
}

using ByteRegister = int8_t __attribute__((vector_size(16)));

__attribute__((noinline)) IntRegister look_up(const int8_t* table, IntRegister indices) {
  ByteRegister bytes = ByteRegister(indices);
  for (int i = 0; i < 16; i++) bytes[i] = table[bytes[i]];
  return IntRegister(bytes);
}

// The table's word for each lane. The lanes' indices lie four bytes apart.
template <class Index>
__attribute__((noinline)) IntRegister gather(const uint8_t* table, const uint8_t* indices) {
  return each_lane<IntRegister>([&](int i) { return read<int32_t>(table + 4 * read<Index>(indices + 4 * i)); });
}

__attribute__((noinline)) IntRegister dot_four(IntRegister codes, int bias, const int8_t* four) {
  IntRegister sum = {};
  for (int i = 0; i < 4; i++) sum += ((codes << (24 - 8 * i) >> 24) - bias) * int32_t(four[i]);
  return sum;
}

// Given sums of activations, over columns {0, 1} and {2, 3} of each four.
INLINE int32_t start_of(uint32_t, uint32_t) { return 0; }

// For each lane, the sum of (code - Bias) * activation, four columns a step.
template <int Bias, bool Wide>
struct Dot {
  IntRegister sum = {};
  INLINE void start(const QuantizedStrip&, int) {}
  INLINE void add(IntRegister codes, const int8_t* four) { sum += dot_four(codes, Bias, four); }
  INLINE IntRegister total() const { return sum; }
};

}  // namespace isa
}  // namespace
}  // namespace stoker

#include "kernels/table.h"

namespace stoker {
extern constexpr Kernels kPortableKernels = make_table("portable");
}
