// The packed layouts that kernels read. Packing loses nothing.
//
// A matrix is a run of panels. A panel interleaves 16 rows, so that a vector lane is an output row.
//   Float layouts:   [column][row]; the block-scaled one has 16 floats before each block.
//   Integer layouts: blocks, each [fp16 field][row], [byte field][row], then one strip for every 32 columns.
// A strip is bit planes of 64-byte vectors, [row][4 columns]. Step s of a strip is columns 4s to 4s + 3. In a plane of
// b bits, each byte holds 8 / b consecutive steps, lowest first. 3, 5 and 6 bits take a low plane and a high one.
// A weight is scale * (code - bias) + offset.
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
  kFloat,       // plain floats, in a panel widened for many tokens
};

enum class Codebook { kNone, kFp4, kNonLinear };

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

  constexpr bool integer() const { return element == Element::kInteger; }
  constexpr int low_bits() const { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
  constexpr int header_bytes() const { return kPanelRows * (2 * halves + bytes); }
  constexpr int block_bytes() const { return header_bytes() + kPanelRows * block * bits / 8; }
  constexpr size_t panel_bytes(int columns) const { return size_t(columns / block) * block_bytes(); }
};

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
