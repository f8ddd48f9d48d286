// Formats whose values are a scale times a code.
#pragma once

#include "weights/quantize/group.h"

namespace stoker {
namespace {

// Eight bits leave too little error to be worth a search.
inline void q8_0(const Floats* values, const Floats*, const Output& out) {
  const Group<32, Integers<-127, 127>> group = {values, nullptr};
  const Floats exact = abs(group.range().extreme()) / 127;
  const Floats scale = round_half(exact < Half::kLeastNormal && exact > 0 ? exact + Half::kLeast / 2 : exact);
  Ints codes[32];
  group.codes(divide(all(1), scale), Floats{}, 0, codes);
  out.put<2>(0, half_bits(scale));
  out.put_bytes(2, 32, [&](int j) { return codes[j]; });
}

// Q4_0 and Q5_0. Each trial puts the extreme value near the lowest code, and fits a scale to the codes that result.
template <int Bits>
void q_0(const Floats* values, const Floats* weights, const Output& out) {
  constexpr int kZero = 1 << (Bits - 1);
  const Group<32, Integers<-kZero, kZero - 1>> group = {values, weights};
  const Floats unit = divide(all(-1), group.range().extreme());
  Best<1> best;
  for (const float past : {0.f, -1.05f, -0.7f, -0.35f, 0.35f, 0.7f, 1.05f}) {
    const Sums sums = group.sums(unit * (kZero + past));
    const Floats scale = round_half(sums.best_scale());
    best.offer(sums.error(scale), {scale});
  }
  Ints codes[32];
  group.codes(divide(all(1), best.fields[0]), Floats{}, kZero, codes);
  out.put<2>(0, half_bits(best.fields[0]));
  if constexpr (Bits == 5) {
    Ints fifth_bits{};
    for (int i = 0; i < 32; i++) fifth_bits |= codes[i] >> 4 << i;
    out.put<4>(2, fifth_bits);
  }
  out.put_nibbles(Bits == 5 ? 6 : 2, 16, codes);
}

// The groups' eight-bit scales are fine enough to search directly. The block's scale is then fitted to them.
inline void q6_k(const Floats* values, const Floats* weights, const Output& out) {
  const auto group = [&](int g) { return Group<16, Integers<-32, 31>>{values + 16 * g, weights + 16 * g}; };
  Floats plain[16], largest{};
  for (int g = 0; g < 16; g++) {
    plain[g] = group(g).range().extreme() / -32;
    largest = abs(plain[g]) > abs(largest) ? plain[g] : largest;
  }
  Floats unit = round_half(largest / -122);
  Floats steps[16];
  Sums whole;
  for (int g = 0; g < 16; g++) {
    const Floats start = divide(plain[g], unit), stride = with_sign_of(start, max(all(1), abs(start) / 80));
    Best<3> best;
    for (int trial = -2; trial <= 7; trial++) {
      const Floats step = Integers<-128, 127>::round(start + float(trial) * stride);
      const Sums sums = group(g).sums(divide(all(1), unit * step));
      best.offer(sums.error(unit * step), {step, sums.qq * step * step, sums.qx * step});
    }
    steps[g] = best.fields[0], whole.qq += best.fields[1], whole.qx += best.fields[2];
  }
  unit = round_half(whole.best_scale());

  Ints codes[256];
  for (int g = 0; g < 16; g++) group(g).codes(divide(all(1), unit * steps[g]), Floats{}, 32, codes + 16 * g);
  for (int half = 0; half < 2; half++) {
    const Ints* own = codes + 128 * half;
    out.put_nibbles(64 * half, 64, own);
    out.put_bytes(128 + 32 * half, 32, [&](int j) {
      return own[j] >> 4 | own[j + 32] >> 4 << 2 | own[j + 64] >> 4 << 4 | own[j + 96] >> 4 << 6;
    });
  }
  out.put_bytes(192, 16, [&](int g) { return to_ints(steps[g]); });
  out.put<2>(208, half_bits(unit));
}

// Tries the E4M3 scales that put a group's largest value from about 7 down to 3.5, where the grid is finer.
inline void nvfp4(const Floats* values, const Floats* weights, const Output& out) {
  using E2M1 = SmallFloat<1, 1, 6>;
  using E4M3 = SmallFloat<3, 7, 448>;
  for (int g = 0; g < 4; g++) {
    Floats magnitudes[16];
    for (int i = 0; i < 16; i++) magnitudes[i] = abs(values[16 * g + i]);
    const Group<16, E2M1> group = {magnitudes, weights + 16 * g};
    const Floats start = to_floats(E4M3::encode(E4M3::round(group.range().high / 6)));
    Best<1> best;
    for (int trial = -2; trial <= 6; trial++) {
      const Floats scale = E4M3::decode(to_ints(clamp(start + float(trial), 1, 126)));
      best.offer(group.sums(1 / scale).error(scale), {scale});
    }
    const Floats inverse = 1 / best.fields[0];
    Ints codes[16];
    for (int i = 0; i < 16; i++)
      codes[i] = E2M1::encode(E2M1::round(magnitudes[i] * inverse)) | ((values[16 * g + i] < 0) & 8);
    out.put<1>(g, E4M3::encode(best.fields[0]));
    out.put_nibbles(4 + 8 * g, 8, codes);
  }
}

}  // namespace
}  // namespace stoker
