// The packed layouts that kernels read. Packing loses nothing.
//
// A matrix is a run of panels. A panel interleaves 16 rows, so that a vector lane is an output row.
//   Float layouts:   [column][row]; the block-scaled one has 16 floats before each block.
//   Integer layouts: blocks, each [fp16 field][row], [byte field][row], then one strip for every 32 columns.
// A strip is bit planes of 64-byte vectors, [row][4 columns]. Step s of a strip is columns 4s to 4s + 3. In a plane of
// b bits, each byte holds 8 / b consecutive steps, lowest first. 3 and 5 bits take a low plane and a high one.
// With 6 bits, three vectors a, b and c hold a step each in their bytes' low bits. Their high bits are chosen so that
// a >> 2 ^ b >> 4 ^ c >> 6, on signed words, has a fourth step there, which is half the work of joining two planes.
// A weight is scale * (code - bias) + offset. A lone bit stands for the code 0 or 2.
//
// In a layout of trits, a strip is one vector. Each byte is a fraction of 256, less a half, whose five digits in base
// three are steps 0 to 4. The byte fields are vectors of two bits: steps 5 to 7 of four strips, then of the next four.
//
// In a grid layout, a strip holds indices into a grid of 32-bit entries, which follows the matrix's last panel. An
// entry is four or eight columns of a four-bit plane: codes with a sign above the number of a magnitude. The strip's
// vectors are the indices' low bytes, [row][4 indices], and then any signs that the grid leaves out: bit 4h + w of a
// byte is for step 2w + h. The byte fields are the groups' scales and then the indices' high bits, both lowest first.
// Look-ups are slow, so as far as a fifth more memory allows, a block's first strips are looked up at load: these plain
// strips are four-bit planes. A compact layout has none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>

namespace stoker {

constexpr int kPanelRows = 16;
constexpr int kStrip = 32;
constexpr int kVectorBytes = 64;

enum class Element { kInteger, kF32, kF16, kBF16, kF8 };

// Where a group's scale and offset come from, given fp16 fields h and byte fields b.
enum class Scales {
  kNone,
  kHalf,        // h0
  kHalfOffset,  // h0; h1
  kHalfZero,    // h0; -h0 * b0
  kSigned,      // h0 * int8(b[group])
  kNibbles,     // h0 * low nibble; -h1 * high nibble
  kSixBit,      // h0 * six bits; -h1 * six bits
  kE8M0,        // 2^(b0 - 128): halved, as the FP4 codebook is doubled
  kE4M3,        // e4m3(b[group]) / 2
  kOdd,         // h0 * (2 * nibble[group] + 1) / divisor
  kFloat,       // plain floats, in a panel widened for many tokens
};

enum class Codebook { kNone, kFp4, kNonLinear, kGrid };

struct Layout {
  Element element = Element::kInteger;
  int bits = 0;
  int bias = 0;
  Codebook codebook = Codebook::kNone;
  int block = 1;
  int group = 32;
  Scales scales = Scales::kNone;
  bool offsets = false;
  int halves = 0;
  int bytes = 0;
  // Values span all of int8, so that sums of products overflow 16 bits.
  bool wide = false;
  bool trits = false;
  // Of a grid layout: an entry's columns, an index's bits above its byte, and a byte for each magnitude, lowest first.
  int entry = 0;
  int high_bits = 0;
  uint64_t magnitudes = 0;
  int divisor = 1;
  int plain_strips = 0;

  constexpr bool integer() const { return element == Element::kInteger; }
  constexpr int low_bits() const { return bits == 8 ? 8 : bits >= 4 ? 4 : bits >= 2 ? 2 : 1; }
  constexpr int index_vectors() const { return 8 / entry; }
  constexpr int scale_bytes() const { return block / group / 2; }
  constexpr int grid_bytes() const { return entry ? 1024 << high_bits : 0; }
  constexpr int header_bytes() const { return kPanelRows * (2 * halves + bytes); }
  constexpr int block_bytes() const {
    return header_bytes() + kPanelRows * block * bits / 8 + plain_strips * (4 - bits) * kVectorBytes;
  }
  constexpr int strip_at(int strip) const {
    const int plain = plain_strips == 0 || strip > plain_strips ? plain_strips : strip;
    return header_bytes() + (strip * bits + plain * (4 - bits)) * kVectorBytes;
  }
  constexpr int late_step_at(int strip, int step) const {
    return 2 * kPanelRows * halves + ((strip >> 2) * 3 + step - 5) * kVectorBytes;
  }
  constexpr size_t panel_bytes(int columns) const { return size_t(columns / block) * block_bytes(); }
};

// Sums of magnitudes under 16 fit in 16 bits. Larger ones take a bias of 64, with which only pairs of products do.
constexpr Layout grid_layout(int entry, int high_bits, bool signs, int group, int divisor, uint64_t magnitudes,
                             int plain_strips = 0) {
  return {.bits = 8 / entry + signs,
          .bias = magnitudes & 0xf0f0f0f0f0f0f0f0 ? 64 : 16,
          .codebook = Codebook::kGrid,
          .block = 256,
          .group = group,
          .scales = Scales::kOdd,
          .halves = 1,
          .bytes = 128 / group + (8 - plain_strips) * 4 * high_bits / entry,
          .entry = entry,
          .high_bits = high_bits,
          .magnitudes = magnitudes,
          .divisor = divisor,
          .plain_strips = plain_strips};
}

enum LayoutId {
  kF32,
  kF16,
  kBF16,
  kF8,
  kF8Block,
  kQ8_0,
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ2_K,
  kQ3_K,
  kQ4_K,
  kQ5_K,
  kQ6_K,
  kIQ4_NL,
  kIQ4_XS,
  kMXFP4,
  kNVFP4,
  kInt4G32,
  kInt4G128,
  kQ1_0,
  kQ2_0,
  kTQ2_0,
  kTQ1_0,
  kIQ1_S,
  kIQ1_M,
  kIQ2_XXS,
  kIQ2_S,
  kIQ3_XXS,
  kIQ3_S,
  kCompactIQ3_XXS,
  kCompactIQ3_S,
  kLayoutCount
};

// clang-format off
constexpr Layout kLayouts[] = {
    {.element = Element::kF32,  .bits = 32},
    {.element = Element::kF16,  .bits = 16},
    {.element = Element::kBF16, .bits = 16},
    {.element = Element::kF8,   .bits = 8},
    {.element = Element::kF8,   .bits = 8, .block = 128, .bytes = 4},
    {.bits = 8,             .block = 32,               .scales = Scales::kHalf,                        .halves = 1, .wide = true},
    {.bits = 4, .bias = 8,  .block = 32,               .scales = Scales::kHalf,                        .halves = 1},
    {.bits = 4,             .block = 32,               .scales = Scales::kHalfOffset, .offsets = true, .halves = 2},
    {.bits = 5, .bias = 16, .block = 32,               .scales = Scales::kHalf,                        .halves = 1},
    {.bits = 5, .bias = 16, .block = 32,               .scales = Scales::kHalfOffset, .offsets = true, .halves = 2},
    {.bits = 2,             .block = 256, .group = 16, .scales = Scales::kNibbles,    .offsets = true, .halves = 2, .bytes = 16},
    {.bits = 3, .bias = 4,  .block = 256, .group = 16, .scales = Scales::kSigned,                      .halves = 1, .bytes = 16},
    {.bits = 4,             .block = 256,              .scales = Scales::kSixBit,     .offsets = true, .halves = 2, .bytes = 12},
    {.bits = 5, .bias = 16, .block = 256,              .scales = Scales::kSixBit,     .offsets = true, .halves = 2, .bytes = 12},
    {.bits = 6, .bias = 32, .block = 256, .group = 16, .scales = Scales::kSigned,                      .halves = 1, .bytes = 16},
    {.bits = 4,             .codebook = Codebook::kNonLinear, .block = 32,       .scales = Scales::kHalf,   .halves = 1, .wide = true},
    {.bits = 4,             .codebook = Codebook::kNonLinear, .block = 256,      .scales = Scales::kSigned, .halves = 1, .bytes = 8, .wide = true},
    {.bits = 4, .bias = 16, .codebook = Codebook::kFp4, .block = 32,              .scales = Scales::kE8M0, .bytes = 1},
    {.bits = 4, .bias = 16, .codebook = Codebook::kFp4, .block = 32, .group = 16, .scales = Scales::kE4M3, .bytes = 2},
    {.bits = 4,             .block = 32,               .scales = Scales::kHalfZero,   .offsets = true, .halves = 1, .bytes = 1},
    {.bits = 4,             .block = 128,              .scales = Scales::kHalfZero,   .offsets = true, .halves = 1, .bytes = 1},
    {.bits = 1, .bias = 1,  .block = 128,              .scales = Scales::kHalf,                        .halves = 1},
    {.bits = 2, .bias = 1,  .block = 64,               .scales = Scales::kHalf,                        .halves = 1},
    {.bits = 2, .bias = 1,  .block = 256,              .scales = Scales::kHalf,                        .halves = 1},
    {.bits = 1, .bias = 1,  .block = 256,              .scales = Scales::kHalf,                        .halves = 1, .bytes = 24, .trits = true},
    grid_layout(8, 4, false, 32, 8, 0x090701),
    grid_layout(8, 4, false, 16, 8, 0x090701),
    grid_layout(8, 0, true,  32, 8, 0x2b1908),
    grid_layout(8, 2, true,  16, 8, 0x2b1908),
    grid_layout(4, 0, true,  32, 4, 0x3e342c241c140c04, 3),
    grid_layout(4, 1, true,  32, 1, 0x0f0d0b0907050301, 7),
    grid_layout(4, 0, true,  32, 4, 0x3e342c241c140c04),
    grid_layout(4, 1, true,  32, 1, 0x0f0d0b0907050301),
};
// clang-format on
static_assert(std::size(kLayouts) == kLayoutCount);

// Twice each E2M1 value, plus the bias of 16.
alignas(16) constexpr int8_t kFp4Codes[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
alignas(16) constexpr int8_t kNonLinearCodes[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                    1,    13,   25,  38,  53,  69,  89,  113};

// 32 activations as int8, for integer layouts. Sums are over [all 32, the first 16, the last 16].
struct alignas(64) QuantizedStrip {
  int8_t values[kStrip];
  float scale;
  float sums[3];
  // What a dot product starts from, to cancel the bias: see `start_of` in isa/.
  int32_t starts[3];
};

}  // namespace stoker
