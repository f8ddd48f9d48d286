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

template <uint64_t Magnitudes, int Bias>
alignas(16) constexpr auto kGridCodes = [] {
  struct {
    int8_t values[16];
  } codes = {};
  for (int i = 0; i < 16; i++) codes.values[i] = Bias + (i < 8 ? 1 : -1) * int(Magnitudes >> i % 8 * 8 & 255);
  return codes;
}();

template <Layout L>
constexpr const int8_t* codebook_of() {
  if constexpr (L.codebook == Codebook::kGrid) return kGridCodes<L.magnitudes, L.bias>.values;
  return L.codebook == Codebook::kFp4 ? kFp4Codes : kNonLinearCodes;
}

template <int Step>
INLINE Ints read_six_bits(const uint8_t* strip) {
  const auto vector = [&](int i) INLINED { return load_ints(strip + (Step / 4 * 3 + i) * kVectorBytes); };
  return (Step % 4 < 3 ? vector(Step % 4) : vector(0) >> 2 ^ vector(1) >> 4 ^ vector(2) >> 6) & 0x3f3f3f3f;
}

// Four columns of 16 rows, a byte each.
template <Layout L, int Step>
INLINE Ints read_codes(const uint8_t* strip) {
  if constexpr (L.bits == 6) return read_six_bits<Step>(strip);
  constexpr int kLow = L.low_bits();
  Ints codes = read_plane<kLow, Step, L.bits == 1>(strip);
  if constexpr (L.bits > kLow) codes = codes | read_plane<L.bits - kLow, Step, kLow>(strip + kLow * kVectorBytes);
  if constexpr (L.codebook != Codebook::kNone) codes = EACH(isa::look_up(codebook_of<L>(), codes.parts[i]));
  return codes;
}

// Tripling a fraction drops its first digit.
template <int Step>
INLINE IntRegister digit(IntRegister fractions) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(IntRegister))));
  using Signed = int8_t __attribute__((vector_size(sizeof(IntRegister))));
  Bytes rest = Bytes(fractions);
  UNROLL for (int i = 0; i < Step; i++) rest += Bytes(IntRegister(rest + rest));
  return IntRegister(-(Signed(rest) > -43) - (Signed(rest) > 42));
}

template <Layout L, int Step>
INLINE Ints read_step(const uint8_t* header, const uint8_t* strip, int group) {
  if constexpr (!L.trits)
    return read_codes<L, Step>(strip);
  else if constexpr (Step < 5)
    return EACH(digit<Step>(load_ints(strip).parts[i]));
  else
    return load_ints(header + L.late_step_at(group, Step)) >> (group & 3) * 2 & 0x03030303;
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
  } else if constexpr (L.scales == Scales::kOdd) {
    const Floats nibble = to_floats(load_u8(at(group >> 1)) >> (group & 1) * 4 & 15);
    out.scale = half(0) * fma(nibble, splat(2.f / L.divisor), splat(1.f / L.divisor));
  } else if constexpr (L.scales == Scales::kE8M0) {
    out.scale = as_floats(load_u8(at(0)) << 23) * 0.5f;
  } else {
    out.scale = load_f8_over_256(at(group)) * 128.f;
  }
  // These formats store unbiased codes; the bias is only there to keep sums within 16 bits.
  if constexpr (L.offsets && L.bias != 0) out.offset = fma(out.scale, splat(L.bias), out.offset);
  return out;
}

// `sum` says which of the input's sums is this group's.
template <Layout L>
INLINE void add_group(Ints dots, const GroupScales& scales, const QuantizedStrip& input, int sum, float* sums) {
  Floats total = fma(to_floats(dots), scales.scale * splat(input.scale), load(sums));
  if constexpr (L.offsets) total = fma(scales.offset, splat(input.sums[sum]), total);
  store(total, sums);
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

// Room for a strip's indices with their high bits. Inside the reader, it would force the rest of that into memory.
struct alignas(64) WholeIndices {
  uint8_t bytes[4 * kVectorBytes];
};

// What `read_codes` is to other strips, for one of indices. Its steps must be taken in order.
template <Layout L>
struct GridReader {
  static constexpr int kVectors = L.index_vectors(), kHigh = L.high_bits, kHighBytes = kVectors * kHigh / 2;
  const uint8_t *strip, *grid;
  // For each vector of low bytes, a vector of its even indices and one of its odd ones, as [row][2] of 16 bits.
  uint8_t* whole;
  Ints held;

  INLINE GridReader(const uint8_t* header, const uint8_t* strip, int place, const uint8_t* grid, WholeIndices& room)
      : strip(strip), grid(grid), whole(room.bytes) {
    if constexpr (kHighBytes > 0) {
      const uint8_t* fields = header + kPanelRows * (2 * L.halves + L.scale_bytes() + kHighBytes * place);
      Ints high = load_u8(fields);
      high = high << 8 | (kHighBytes == 2 ? load_u8(fields + kPanelRows) << 24 : high << (24 - 2 * kHigh));
      UNROLL for (int half = 0; half < 2 * kVectors; half++) {
        const Ints low = load_ints(strip + half / 2 * kVectorBytes) >> half % 2 * 8 & 0x00ff00ff;
        const Ints above = high >> (half / 2 * 4 + half % 2) * kHigh & 0x01000100 * ((1 << kHigh) - 1);
        store(low | above, whole + half * kVectorBytes);
      }
      // Loading an index costs less than moving it out of a vector, which the compiler would do.
      asm("" : "+m"(room));
    }
  }

  template <int Step>
  INLINE Ints codes() {
    Ints codes;
    if constexpr (L.entry == 4) {
      constexpr int kBit = Step % 2 * 4 + Step / 2;
      const Ints signs = load_ints(strip + kVectors * kVectorBytes);
      codes = entries(Step) | ((kBit < 4 ? signs << ((3 - kBit) & 7) : signs >> ((kBit - 3) & 7)) & 0x08080808);
    } else if constexpr (Step % 2 == 0) {
      held = entries(Step / 2);
      if constexpr (L.bits > kVectors)
        held = held | (load_ints(strip + kVectorBytes) << (3 - Step / 2) & int32_t(0x88888888));
      codes = held & 0x0f0f0f0f;
    } else {
      codes = held >> 4 & 0x0f0f0f0f;
    }
    return EACH(isa::look_up(codebook_of<L>(), codes.parts[i]));
  }

  // What each row's nth index picks.
  INLINE Ints entries(int n) const {
    using Index = std::conditional_t<kHigh == 0, uint8_t, uint16_t>;
    const uint8_t* indices =
        kHigh ? whole + (n / 4 * 2 + n % 2) * kVectorBytes + (n & 2) : strip + n / 4 * kVectorBytes + n % 4;
    return EACH(isa::gather<Index>(grid, indices + 4 * i * kRegisterLanes));
  }
};

constexpr Layout of_plain_strips(Layout layout) {
  layout.bits = 4, layout.entry = 0;
  return layout;
}

// Calls body(codes), where codes(Constant<step>) gives each step of a grid layout's strip in turn.
template <Layout L, class Body>
INLINE void with_grid_codes(const uint8_t* header, int strip, const uint8_t* grid, Body body) {
  const uint8_t* vectors = header + L.strip_at(strip);
  if constexpr (L.plain_strips > 0)
    if (strip < L.plain_strips)
      return body([&](auto step) INLINED { return read_codes<of_plain_strips(L), step>(vectors); });
  WholeIndices indices;
  GridReader<L> reader(header, vectors, strip - L.plain_strips, grid, indices);
  body([&](auto step) INLINED { return reader.template codes<step>(); });
}

// The same weights with a byte for each code and floats for scales, so that many tokens share the unpacking.
constexpr Layout widened(Layout layout) {
  return {.bits = 8,
          .bias = layout.bias == 1 ? 8 : layout.bias,  // to share the tiles of Q4_0
          .block = kStrip,
          .group = layout.group,
          .scales = Scales::kFloat,
          .offsets = layout.offsets,
          .bytes = 4 * (1 + layout.offsets) * kStrip / layout.group,
          .wide = layout.wide};
}

template <Layout L>
__attribute__((noinline)) void widen(const uint8_t* panel, const uint8_t* grid, int strips, uint8_t* out) {
  constexpr int kRaised = 0x01010101 * (widened(L).bias - L.bias);
  each_strip<L>(panel, strips, [&](const uint8_t* header, const uint8_t* codes, int group, int) INLINED {
    UNROLL for (int part = 0; part < kStrip / L.group; part++) {
      const GroupScales scales = read_scales<L>(header, group + part);
      store(scales.scale, out), out += kVectorBytes;
      if (L.offsets) store(scales.offset, out), out += kVectorBytes;
    }
    if constexpr (L.entry)
      with_grid_codes<L>(header, group / (kStrip / L.group), grid, [&](auto read) INLINED {
        repeat<8>([&](auto step) INLINED { store(read(step), out), out += kVectorBytes; });
      });
    else
      repeat<8>([&](auto step)
                    INLINED { store(read_step<L, step>(header, codes, group) + kRaised, out), out += kVectorBytes; });
  });
}

template <Layout L>
void decode_integer_row(const uint8_t* panel, const uint8_t* grid, int columns, int row, float* out) {
  constexpr Layout W = widened(L);
  alignas(64) uint8_t block[W.panel_bytes(L.block)];
  for (int first = 0; first < columns; first += L.block) {
    widen<L>(panel + L.panel_bytes(first), grid, L.block / kStrip, block);
    for (int column = 0; column < L.block; column += L.group) {
      const uint8_t* strip = block + column / kStrip * W.block_bytes();
      const uint8_t* scales = strip + column % kStrip / L.group * (1 + L.offsets) * kVectorBytes + 4 * row;
      const float scale = read<float>(scales), offset = L.offsets ? read<float>(scales + kVectorBytes) : 0;
      for (int i = column % kStrip; i < column % kStrip + L.group; i++)
        *out++ = scale * (int8_t(strip[W.header_bytes() + i / 4 * kVectorBytes + 4 * row + i % 4]) - W.bias) + offset;
    }
  }
}

}  // namespace
}  // namespace stoker
