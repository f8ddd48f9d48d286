// Vectors of 16 lanes, made of as many registers as that takes. Sums across lanes have one order everywhere.
#pragma once

#include "kernels/prelude.h"

namespace stoker {
namespace {

constexpr int kLanes = kPanelRows;
constexpr int kRegisterLanes = sizeof(FloatRegister) / sizeof(float);
constexpr int kParts = kLanes / kRegisterLanes;

template <class Register>
struct Lanes {
  Register parts[kParts];
};
using Floats = Lanes<FloatRegister>;
using Ints = Lanes<IntRegister>;

template <class Part>
INLINE auto each(Part part) {
  Lanes<decltype(part(0))> out;
  UNROLL for (int i = 0; i < kParts; i++) out.parts[i] = part(i);
  return out;
}
#define EACH(expression) each([&]([[maybe_unused]] int i) INLINED { return expression; })

#define LANEWISE(op)                                    \
  template <class R>                                    \
  INLINE Lanes<R> operator op(Lanes<R> a, Lanes<R> b) { \
    return EACH(a.parts[i] op b.parts[i]);              \
  }                                                     \
  template <class R, class Scalar>                      \
  INLINE Lanes<R> operator op(Lanes<R> a, Scalar b) {   \
    return EACH(a.parts[i] op b);                       \
  }
LANEWISE(+)
LANEWISE(-)
LANEWISE(*)
LANEWISE(/)
LANEWISE(&)
LANEWISE(|)
LANEWISE(^)
LANEWISE(<<)
LANEWISE(>>)
#undef LANEWISE

INLINE Floats splat(float value) { return EACH(isa::broadcast(value)); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return EACH(isa::fma(a.parts[i], b.parts[i], c.parts[i])); }
// Both give `b` if either is NaN.
INLINE Floats max(Floats a, Floats b) { return EACH(a.parts[i] > b.parts[i] ? a.parts[i] : b.parts[i]); }
INLINE Floats min(Floats a, Floats b) { return EACH(a.parts[i] < b.parts[i] ? a.parts[i] : b.parts[i]); }
INLINE Floats to_floats(Ints a) { return EACH(__builtin_convertvector(a.parts[i], FloatRegister)); }
INLINE Floats as_floats(Ints a) { return EACH(FloatRegister(a.parts[i])); }
INLINE Ints as_ints(Floats a) { return EACH(IntRegister(a.parts[i])); }
INLINE Floats abs(Floats a) { return as_floats(as_ints(a) & 0x7fffffff); }

INLINE Floats load(const void* in) {
  return EACH(read<FloatRegister>(static_cast<const float*>(in) + i * kRegisterLanes));
}
INLINE Ints load_ints(const uint8_t* in) { return EACH(read<IntRegister>(in + 4 * i * kRegisterLanes)); }
INLINE Ints load_u8(const uint8_t* in) { return EACH(isa::load_u8(in + i * kRegisterLanes)); }
INLINE Ints load_i8(const uint8_t* in) { return EACH(isa::load_i8(in + i * kRegisterLanes)); }
INLINE Floats load_f16(const uint8_t* in) { return EACH(isa::load_f16(in + 2 * i * kRegisterLanes)); }
INLINE Floats load_bf16(const uint8_t* in) { return as_floats(EACH(isa::load_u16(in + 2 * i * kRegisterLanes)) << 16); }
INLINE Floats load_f8_over_256(const uint8_t* in) { return EACH(isa::load_f8(in + i * kRegisterLanes)); }

template <class Register>
INLINE void store(Lanes<Register> value, void* out) {
  UNROLL for (int i = 0; i < kParts; i++) write(static_cast<uint8_t*>(out) + i * sizeof(Register), value.parts[i]);
}
INLINE void store_f16(Floats value, uint8_t* out) {
  UNROLL for (int i = 0; i < kParts; i++) isa::store_f16(value.parts[i], out + 2 * i * kRegisterLanes);
}
INLINE void store_i8(Ints value, int8_t* out) {
  UNROLL for (int i = 0; i < kParts; i++) isa::store_i8(value.parts[i], out + i * kRegisterLanes);
}

// For a row's last vector, which may have fewer than 16 floats left.
INLINE Floats load_up_to(const float* in, int count, float fill = 0) {
  if (count >= kLanes) [[likely]]
    return load(in);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; i++) lanes[i] = i < count ? in[i] : fill;
  return load(lanes);
}
INLINE void store_up_to(Floats value, int count, float* out) {
  if (count >= kLanes) [[likely]]
    return store(value, out);
  float lanes[kLanes];
  store(value, lanes);
  std::memcpy(out, lanes, count * sizeof(float));
}

// Lanes [first, last) of `value`, and `fill` in the others.
INLINE Floats keep_lanes(Floats value, int first, int last, float fill) {
  static constexpr int32_t kIndices[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Ints lane = load_ints(reinterpret_cast<const uint8_t*>(kIndices));
  return EACH((lane.parts[i] >= first) & (lane.parts[i] < last) ? value.parts[i] : isa::broadcast(fill));
}

using FourFloats = float __attribute__((vector_size(16)));
using FourInts = int32_t __attribute__((vector_size(16)));

template <class Four, class Register, class Join>
INLINE Four fold_to_four(Lanes<Register> value, Join join) {
  Four quarters[4];
  store(value, quarters);
  return join(join(quarters[0], quarters[2]), join(quarters[1], quarters[3]));
}
INLINE float sum_lanes(Floats value) {
  const auto four = fold_to_four<FourFloats>(value, [](auto a, auto b) INLINED { return a + b; });
  return (four[0] + four[2]) + (four[1] + four[3]);
}
INLINE float max_lanes(Floats value) {
  const auto four = fold_to_four<FourFloats>(value, [](auto a, auto b) INLINED { return a > b ? a : b; });
  return greater(greater(four[0], four[2]), greater(four[1], four[3]));
}

// Adding this rounds a float to an integer, which then stands in the sum's lowest bits.
constexpr float kRounder = 0x1.8p23f;

INLINE Ints round_times(Floats x, float factor) {
  return as_ints(fma(x, splat(factor), splat(kRounder))) - as_ints(splat(kRounder));
}
// The second term is zero unless an input is not finite. Rounding would hide that.
INLINE float int8_scale(float largest, float sum) { return largest / 127.f + sum * 0.f; }
INLINE float int8_inverse(float largest) { return largest > 1e-30f ? 127.f / largest : 0.f; }

// GCC clamps to a constant that it knows with a comparison and a blend, in place of one instruction.
constexpr float kExpLimits[] = {-88.f, 88.f};

// Within 2 units in the last place. Exactly 1 at 0, exactly 0 below -87.7, and NaN stays NaN.
template <bool MayBePositive = true>
INLINE Floats exp(Floats x) {
  const float* limits = anew(kExpLimits);
  x = max(splat(limits[0]), x);
  if constexpr (MayBePositive) x = min(splat(limits[1]), x);
  const Floats shifted = fma(x, splat(1.44269504f), splat(kRounder + 127)), power = shifted - (kRounder + 127);
  const Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));
  Floats series = fma(splat(1.3948581e-3f), rest, splat(8.3751259e-3f));
  series = fma(series, rest, splat(4.1666218e-2f));
  series = fma(series, rest, splat(0.16666415f));
  series = fma(series, rest, splat(0.5f));
  series = fma(series, rest, splat(1.f));
  return fma(series, rest, splat(1.f)) * as_floats(as_ints(shifted) << 23);
}

INLINE Floats sigmoid(Floats x) { return splat(1.f) / (exp(splat(0.f) - x) + 1.f); }

}  // namespace
}  // namespace stoker
