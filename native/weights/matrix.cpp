#include "weights/matrix.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "weights/unpackers.h"

namespace stoker {
namespace {

template <int Bits>
void pack_plane(const uint8_t* codes, int shift, uint8_t* lane) {
  constexpr int kSteps = 8 / Bits;
  constexpr uint32_t kMask = 0x01010101u * ((1 << Bits) - 1);
  for (int vector = 0; vector < Bits; vector++) {
    uint32_t packed = 0;
    for (int step = 0; step < kSteps; step++) {
      uint32_t four;
      std::memcpy(&four, codes + 4 * (vector * kSteps + step), 4);
      packed |= (four >> shift & kMask) << step * Bits;
    }
    std::memcpy(lane + vector * kVectorBytes, &packed, 4);
  }
}

// Each vector's high bits mend two bits of the fourth step, and disturb only those above them.
void pack_six_bits(const uint8_t* codes, uint8_t* lane) {
  for (int half = 0; half < 2; half++) {
    int32_t steps[4];
    std::memcpy(steps, codes + 16 * half, sizeof steps);
    for (int i = 2; i >= 0; i--) {
      const int32_t wrong = steps[0] >> 2 ^ steps[1] >> 4 ^ steps[2] >> 6 ^ steps[3];
      steps[i] |= wrong << (2 + 2 * i) & 0xc0c0c0c0;
      std::memcpy(lane + (3 * half + i) * kVectorBytes, steps + i, 4);
    }
  }
}

template <LayoutId Id>
void pack_trits(const uint8_t* codes, int row, uint8_t* out) {
  constexpr Layout L = kLayouts[Id];
  for (int strip = 0; strip < L.block / kStrip; strip++, codes += kStrip)
    for (int column = 0; column < 4; column++) {
      int number = 0;
      for (int step = 0; step < 5; step++) number = 3 * number + codes[4 * step + column];
      out[L.strip_at(strip) + 4 * row + column] = (256 * number + 242) / 243 - 128;
      for (int step = 5; step < 8; step++) {
        uint8_t& four = out[L.late_step_at(strip, step) + 4 * row + column];
        four = (strip % 4 ? four : 0) | codes[4 * step + column] << strip % 4 * 2;
      }
    }
}

template <LayoutId Id>
void pack_block(const uint16_t* halves, const uint8_t* bytes, const uint8_t* codes, int row, uint8_t* out) {
  constexpr Layout L = kLayouts[Id];
  for (int i = 0; i < L.halves; i++) std::memcpy(out + 2 * (i * kPanelRows + row), halves + i, 2);
  if constexpr (L.trits) return pack_trits<Id>(codes, row, out);
  for (int i = 0; i < L.bytes; i++) out[(2 * L.halves + i) * kPanelRows + row] = bytes[i];
  for (int strip = 0; strip < L.block / kStrip; strip++) {
    uint8_t* lane = out + L.strip_at(strip) + 4 * row;
    if constexpr (L.entry) {
      for (int i = 0; i < (strip < L.plain_strips ? 4 : L.bits); i++)
        std::memcpy(lane + i * kVectorBytes, codes + strip * kStrip + 4 * i, 4);
    } else if constexpr (L.bits == 6) {
      pack_six_bits(codes + strip * kStrip, lane);
    } else {
      pack_plane<L.low_bits()>(codes + strip * kStrip, 0, lane);
      if constexpr (L.bits > L.low_bits())
        pack_plane<L.bits - L.low_bits()>(codes + strip * kStrip, L.low_bits(), lane + L.low_bits() * kVectorBytes);
    }
  }
}

template <LayoutId Id>
void look_up_plain_strips(const uint8_t* grid, unpackers::Block& block) {
  using unpackers::number;
  constexpr Layout L = kLayouts[Id];
  static_assert(L.entry == 4 && L.high_bits <= 1);
  uint8_t* high = block.bytes + L.scale_bytes();
  for (int strip = 0; strip < L.plain_strips; strip++) {
    uint8_t* codes = block.codes + strip * kStrip;
    const auto entry = [&](int step) {
      return number<uint32_t>(grid + 4 * (codes[step] | (L.high_bits ? high[strip] >> step & 1 : 0) << 8));
    };
    uint32_t words[4];
    for (int i = 0; i < 4; i++)
      words[i] = entry(2 * i) | entry(2 * i + 1) << 4 | (number<uint32_t>(codes + 8) << (3 - i) & 0x88888888);
    std::memcpy(codes, words, sizeof words);
  }
  std::memmove(high, high + L.plain_strips * L.high_bits, L.bytes - L.scale_bytes());
}

template <LayoutId Id, int Size, int Bytes, auto Unpack>
void pack_integers(const uint8_t* stored, int rows, int columns, const uint8_t* grid, uint8_t* panel) {
  constexpr Layout L = kLayouts[Id];
  constexpr int kParts = Size / L.block;
  const size_t blocks = columns / Size;
  unpackers::Block unpacked;
  for (size_t block = 0; block < blocks; block++)
    for (int row = 0; row < rows; row++) {
      Unpack(stored + (row * blocks + block) * Bytes, unpacked);
      if constexpr (L.plain_strips > 0) look_up_plain_strips<Id>(grid, unpacked);
      for (int part = 0; part < kParts; part++)
        pack_block<Id>(unpacked.halves, unpacked.bytes + part * L.bytes, unpacked.codes + part * L.block, row,
                       panel + (block * kParts + part) * L.block_bytes());
    }
}

constexpr int kTileRowBytes = 16;

// Interleaving a tile's halves four times transposes its 16 rows, and compiles to vector shuffles.
template <class T>
void transpose_tile(const uint8_t* stored, size_t row_bytes, uint8_t* out) {
  constexpr int kColumns = kTileRowBytes / sizeof(T), kHalf = kPanelRows * kColumns / 2;
  T tile[2 * kHalf], other[2 * kHalf];
  for (int row = 0; row < kPanelRows; row++)
    std::memcpy(tile + row * kColumns, stored + row * row_bytes, kTileRowBytes);
  const auto interleave = [](const T* __restrict in, T* __restrict to) {
    for (int i = 0; i < kHalf; i++) to[2 * i] = in[i], to[2 * i + 1] = in[kHalf + i];
  };
  for (int twice = 0; twice < 2; twice++) interleave(tile, other), interleave(other, tile);
  std::memcpy(out, tile, sizeof tile);
}

template <int Size>
void transpose(const uint8_t* stored, size_t row_bytes, int rows, size_t columns, uint8_t* out) {
  constexpr size_t kRun = 64, kTileColumns = kTileRowBytes / Size;
  size_t first = 0;
  if constexpr (Size <= 2)
    for (; rows == kPanelRows && first + kTileColumns <= columns; first += kTileColumns)
      transpose_tile<std::conditional_t<Size == 1, uint8_t, uint16_t>>(stored + first * Size, row_bytes,
                                                                       out + first * kPanelRows * Size);
  for (; first < columns; first += kRun)
    for (int row = 0; row < rows; row++)
      for (size_t column = first; column < std::min(first + kRun, columns); column++)
        std::memcpy(out + (column * kPanelRows + row) * Size, stored + row * row_bytes + column * Size, Size);
}

template <int Size>
void pack_floats(const uint8_t* stored, int rows, int columns, const uint8_t*, uint8_t* panel) {
  transpose<Size>(stored, size_t(columns) * Size, rows, columns, panel);
}

void pack_scaled_f8(const uint8_t* stored, int rows, int columns, const uint8_t*, uint8_t* panel) {
  constexpr Layout L = kLayouts[kF8Block];
  const size_t blocks = columns / L.block, row_bytes = blocks * (4 + L.block);
  for (size_t block = 0; block < blocks; block++, stored += 4 + L.block, panel += L.block_bytes()) {
    transpose<4>(stored, row_bytes, rows, 1, panel);
    transpose<1>(stored + 4, row_bytes, rows, L.block, panel + L.header_bytes());
  }
}

struct Format {
  const char* name;
  LayoutId layout;
  int block_size, block_bytes;
  void (*pack_panel)(const uint8_t* stored, int rows, int columns, const uint8_t* grid, uint8_t* panel);
};

template <LayoutId Id, int Size, int Bytes, auto Unpack>
constexpr Format integers(const char* name) {
  return {name, Id, Size, Bytes, pack_integers<Id, Size, Bytes, Unpack>};
}

constexpr Format kFormats[] = {
    {"F32", kF32, 1, 4, pack_floats<4>},
    {"F16", kF16, 1, 2, pack_floats<2>},
    {"BF16", kBF16, 1, 2, pack_floats<2>},
    {"F8_E4M3", kF8, 1, 1, pack_floats<1>},
    {"F8_E4M3_B128", kF8Block, 128, 132, pack_scaled_f8},
    integers<kQ8_0, 32, 34, unpackers::q8_0>("Q8_0"),
    integers<kQ4_0, 32, 18, unpackers::q4<1>>("Q4_0"),
    integers<kQ4_1, 32, 20, unpackers::q4<2>>("Q4_1"),
    integers<kQ5_0, 32, 22, unpackers::q5<1>>("Q5_0"),
    integers<kQ5_1, 32, 24, unpackers::q5<2>>("Q5_1"),
    integers<kQ2_K, 256, 84, unpackers::q2_k>("Q2_K"),
    integers<kQ3_K, 256, 110, unpackers::q3_k>("Q3_K"),
    integers<kQ4_K, 256, 144, unpackers::q4_k<false>>("Q4_K"),
    integers<kQ5_K, 256, 176, unpackers::q4_k<true>>("Q5_K"),
    integers<kQ6_K, 256, 210, unpackers::q6_k>("Q6_K"),
    integers<kIQ4_NL, 32, 18, unpackers::q4<1>>("IQ4_NL"),
    integers<kIQ4_XS, 256, 136, unpackers::iq4_xs>("IQ4_XS"),
    integers<kIQ3_S, 256, 110, unpackers::iq3_s>("IQ3_S"),
    integers<kIQ3_XXS, 256, 98, unpackers::iq3_xxs>("IQ3_XXS"),
    integers<kCompactIQ3_S, 256, 110, unpackers::iq3_s>("IQ3_S_COMPACT"),
    integers<kCompactIQ3_XXS, 256, 98, unpackers::iq3_xxs>("IQ3_XXS_COMPACT"),
    integers<kIQ2_S, 256, 82, unpackers::iq2_s>("IQ2_S"),
    integers<kIQ2_S, 256, 74, unpackers::iq2_xs>("IQ2_XS"),
    integers<kIQ2_XXS, 256, 66, unpackers::iq2_xxs>("IQ2_XXS"),
    integers<kIQ1_M, 256, 56, unpackers::iq1_m>("IQ1_M"),
    integers<kIQ1_S, 256, 50, unpackers::iq1_s>("IQ1_S"),
    integers<kTQ2_0, 256, 66, unpackers::tq2_0>("TQ2_0"),
    integers<kTQ1_0, 256, 54, unpackers::tq1_0>("TQ1_0"),
    integers<kQ2_0, 64, 18, unpackers::in_order<2, 64>>("Q2_0"),
    integers<kQ2_0, 128, 34, unpackers::in_order<2, 128>>("PQ2_0"),
    integers<kQ1_0, 128, 18, unpackers::in_order<1, 128>>("Q1_0"),
    integers<kMXFP4, 32, 17, unpackers::mxfp4>("MXFP4"),
    integers<kNVFP4, 64, 36, unpackers::nvfp4>("NVFP4"),
    integers<kMXFP4, 32, 17, unpackers::paired<0, 1, 32>>("MXFP4_PAIRS"),
    integers<kNVFP4, 32, 18, unpackers::paired<0, 2, 32>>("NVFP4_PAIRS"),
    integers<kInt4G32, 32, 19, unpackers::paired<1, 1, 32>>("INT4_G32"),
    integers<kInt4G128, 128, 67, unpackers::paired<1, 1, 128>>("INT4_G128"),
};

int find_format(const std::string& name) {
  for (size_t i = 0; i < std::size(kFormats); i++)
    if (name == kFormats[i].name) return int(i);
  throw std::invalid_argument("no kernel reads the format " + name);
}

}  // namespace

Matrix::Matrix(const std::string& name, int rows, int columns, bool scaled, bool biased)
    : format(find_format(name)),
      layout(kFormats[format].layout),
      rows(rows),
      columns(columns),
      scaled(scaled),
      biased(biased) {
  if (rows <= 0 || columns <= 0 || columns % kFormats[format].block_size)
    throw std::invalid_argument("a matrix must be a positive number of rows of whole blocks");
}

size_t Matrix::stored_row_bytes() const {
  return size_t(columns / kFormats[format].block_size) * kFormats[format].block_bytes;
}

void Matrix::pack(uint8_t* memory, int first_row, const uint8_t* stored, int count, const uint8_t* grid) const {
  if (first_row < 0 || first_row % kPanelRows || count > rows - first_row)
    throw std::invalid_argument("rows to pack must start a panel and lie inside the matrix");
  for (int row = 0; row < count; row += kPanelRows)
    kFormats[format].pack_panel(stored + row * stored_row_bytes(), std::min(kPanelRows, count - row), columns, grid,
                                memory + (first_row + row) / kPanelRows * panel_bytes());
}

}  // namespace stoker
