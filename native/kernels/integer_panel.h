// Reading codes and scales out of an integer panel. weights/layout.h describes it.
#pragma once

#include "kernels/lanes.h"

namespace stoker {
namespace {

template <int Bits, int Step, int Place>
INLINE Ints read_plane(const uint8_t* plane) {
  constexpr int kSteps = 8 / Bits, kShift = Step % kSteps * Bits - Place;
  const Ints vector = load_ints(plane + Step / kSteps * kVectorBytes);
  if constexpr (Bits == 8)
    return vector;
  else if constexpr (kShift >= 0)
    return vector >> kShift & 0x01010101 * (((1 << Bits) - 1) << Place);
  else
    return (vector & 0x01010101 * (((1 << Bits) - 1) << (Place + kShift))) << -kShift;
}

// Four columns of 16 rows, a byte each.
template <Layout L, int Step>
INLINE Ints read_codes(const uint8_t* strip) {
  constexpr int kLow = L.low_bits();
  Ints codes = read_plane<kLow, Step, 0>(strip);
  if constexpr (L.bits > kLow) codes = codes | read_plane<L.bits - kLow, Step, kLow>(strip + kLow * kVectorBytes);
  if constexpr (L.codebook != Codebook::kNone)
    codes = EACH(isa::look_up(L.codebook == Codebook::kFp4 ? kFp4Codes : kNonLinearCodes, codes.parts[i]));
  return codes;
}

struct GroupScales {
  Floats scale, offset;
};

template <Layout L>
INLINE GroupScales read_scales(const uint8_t* header, int group) {
  const auto half = [&](int i) INLINED { return load_f16(header + 2 * kPanelRows * i); };
  const auto at = [&](int i) INLINED { return header + kPanelRows * (2 * L.halves + i); };
  GroupScales out = {splat(0), splat(0)};
  if constexpr (L.scales == Scales::kFloat) {
    out.scale = load(at(4 * (1 + L.offsets) * group));
    if constexpr (L.offsets) out.offset = load(at(8 * group + 4));
    return out;
  } else if constexpr (L.scales == Scales::kHalf) {
    out.scale = half(0);
  } else if constexpr (L.scales == Scales::kHalfOffset) {
    out = {half(0), half(1)};
  } else if constexpr (L.scales == Scales::kHalfZero) {
    out = {half(0), half(0) * to_floats(Ints{} - load_u8(at(0)))};
  } else if constexpr (L.scales == Scales::kSigned) {
    out.scale = half(0) * to_floats(load_i8(at(group)));
  } else if constexpr (L.scales == Scales::kNibbles) {
    const Ints pair = load_u8(at(group));
    out = {half(0) * to_floats(pair & 15), half(1) * to_floats(Ints{} - (pair >> 4))};
  } else if constexpr (L.scales == Scales::kSixBit) {
    Ints scale = load_u8(at(group % 4)), least = load_u8(at(group % 4 + 4));
    if (group < 4) {
      scale = scale & 63, least = least & 63;
    } else {
      const Ints low = load_u8(at(group + 4));
      scale = (low & 15) | (scale >> 2 & 48), least = low >> 4 | (least >> 2 & 48);
    }
    out = {half(0) * to_floats(scale), half(1) * to_floats(Ints{} - least)};
  } else if constexpr (L.scales == Scales::kE8M0) {
    out.scale = as_floats(load_u8(at(0)) << 23) * 0.5f;
  } else {
    out.scale = load_f8_over_256(at(group)) * 128.f;
  }
  // These formats store unbiased codes; the bias is only there to keep sums within 16 bits.
  if constexpr (L.offsets && L.bias != 0) out.offset = fma(out.scale, splat(L.bias), out.offset);
  return out;
}

// Calls body(header, codes, first group in the block, strip index) for each strip.
template <Layout L, class Body>
INLINE void each_strip(const uint8_t* panel, int strips, Body body) {
  constexpr int kStrips = L.block / kStrip;
  for (int first = 0; first < strips; first += kStrips, panel += L.block_bytes()) {
    _Pragma("GCC unroll 1") for (int strip = 0; strip < kStrips; strip++) body(
        panel, panel + L.header_bytes() + strip * L.bits * kVectorBytes, strip * (kStrip / L.group), first + strip);
  }
}

// The same weights with a byte for each code and floats for scales, so that many tokens share the unpacking.
constexpr Layout widened(Layout layout) {
  return {.bits = 8,
          .bias = layout.bias,
          .block = kStrip,
          .group = layout.group,
          .scales = Scales::kFloat,
          .offsets = layout.offsets,
          .bytes = 4 * (1 + layout.offsets) * kStrip / layout.group,
          .wide = layout.wide};
}

template <Layout L>
void widen(const uint8_t* panel, int strips, uint8_t* out) {
  each_strip<L>(panel, strips, [&](const uint8_t* header, const uint8_t* codes, int group, int) INLINED {
    UNROLL for (int part = 0; part < kStrip / L.group; part++) {
      const GroupScales scales = read_scales<L>(header, group + part);
      store(scales.scale, out), out += kVectorBytes;
      if (L.offsets) store(scales.offset, out), out += kVectorBytes;
    }
    repeat<8>([&](auto step) INLINED { store(read_codes<L, step>(codes), out), out += kVectorBytes; });
  });
}

template <Layout L>
void decode_integer_row(const uint8_t* panel, int columns, int row, float* out) {
  constexpr Layout W = widened(L);
  alignas(64) uint8_t block[W.panel_bytes(L.block)];
  for (int first = 0; first < columns; first += L.block) {
    widen<L>(panel + L.panel_bytes(first), L.block / kStrip, block);
    for (int column = 0; column < L.block; column += L.group) {
      const uint8_t* strip = block + column / kStrip * W.block_bytes();
      const uint8_t* scales = strip + column % kStrip / L.group * (1 + L.offsets) * kVectorBytes + 4 * row;
      const float scale = read<float>(scales), offset = L.offsets ? read<float>(scales + kVectorBytes) : 0;
      for (int i = column % kStrip; i < column % kStrip + L.group; i++)
        *out++ = scale * (int8_t(strip[W.header_bytes() + i / 4 * kVectorBytes + 4 * row + i % 4]) - L.bias) + offset;
    }
  }
}

}  // namespace
}  // namespace stoker
