// Each vector lane rounds a block of its own, so a search has no branches and no sums across lanes.
// Everything in this folder has internal linkage, because it is compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

namespace stoker {
namespace {

#ifdef __AVX2__
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

inline Floats all(float value) { return value - Floats{}; }
#ifdef __AVX2__  // Against a constant, GCC would compare and blend.
inline Floats min(Floats a, Floats b) { return __builtin_ia32_minps256(a, b); }
inline Floats max(Floats a, Floats b) { return __builtin_ia32_maxps256(a, b); }
#else
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
#endif
inline Floats clamp(Floats a, float low, float high) { return min(max(a, all(low)), all(high)); }
inline Floats abs(Floats a) { return Floats(Ints(a) & INT32_MAX); }
inline Floats with_sign_of(Floats sign, Floats magnitude) { return Floats(Ints(magnitude) | (Ints(sign) & INT32_MIN)); }
inline Floats nearest(Floats a) { return a + 0x1.8p23f - 0x1.8p23f; }
inline Ints to_ints(Floats a) { return __builtin_convertvector(a, Ints); }
inline Floats to_floats(Ints a) { return __builtin_convertvector(a, Floats); }
inline Floats divide(Floats a, Floats b) { return abs(b) > 1e-30f ? a / b : Floats{}; }

// The magnitudes of a small floating-point type.
template <int MantissaBits, int Bias, int Largest>
struct SmallFloat {
  static constexpr float kLeastNormal = 2.f / (1 << Bias), kLeast = kLeastNormal / (1 << MantissaBits);
  static constexpr int kShift = 23 - MantissaBits, kRebias = (127 - Bias) << MantissaBits;

  static Floats round(Floats a) {
    a = min(a, all(Largest));
    const Floats big = max(Floats(Ints(a) & 0x7f800000), all(kLeastNormal)) * float(1 << kShift);
    return a + big - big;
  }
  static Ints encode(Floats rounded) {
    return rounded < kLeastNormal ? to_ints(rounded * (1 / kLeast)) : (Ints(rounded) >> kShift) - kRebias;
  }
  static Floats decode(Ints bits) {
    return bits < (1 << MantissaBits) ? to_floats(bits) * kLeast : Floats((bits + kRebias) << kShift);
  }
};
using Half = SmallFloat<10, 15, 65504>;

// Only zero rounds to zero.
inline Floats round_half(Floats a) {
  return a == 0 ? Floats{} : with_sign_of(a, Half::round(max(abs(a), all(Half::kLeast))));
}
inline Ints half_bits(Floats rounded) { return Half::encode(abs(rounded)) | ((rounded < 0) & 0x8000); }

// Where each lane's block is stored.
struct Output {
  uint8_t* blocks[kLanes];

  template <int Bytes>
  void put(int offset, Ints value) const {
    for (int lane = 0; lane < kLanes; lane++) {
      const int32_t word = value[lane];
      __builtin_memcpy(blocks[lane] + offset, &word, Bytes);
    }
  }

  // Byte j, of a multiple of four, is byte(j).
  template <class Byte>
  void put_bytes(int offset, int count, Byte byte) const {
    for (int j = 0; j < count; j += 4)
      put<4>(offset + j, (byte(j) & 255) | (byte(j + 1) & 255) << 8 | (byte(j + 2) & 255) << 16 | byte(j + 3) << 24);
  }

  // Byte j holds the low four bits of codes j and j + count.
  void put_nibbles(int offset, int count, const Ints* codes) const {
    put_bytes(offset, count, [&](int j) { return (codes[j] & 15) | codes[j + count] << 4; });
  }
};

}  // namespace
}  // namespace stoker
