// One unpacker for each stored integer format: a row's block in, its fields and one byte a code out.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

namespace stoker::unpackers {

struct Block {
  uint16_t halves[2];
  uint8_t bytes[24];
  uint8_t codes[256];
};
using Stored = const uint8_t* __restrict;

// Byte j holds codes j and j + N.
template <int N>
void split_nibbles(Stored in, uint8_t* __restrict codes) {
  for (int j = 0; j < N; j++) codes[j] = in[j] & 15, codes[j + N] = in[j] >> 4;
}

// Byte j holds codes 2j and 2j + 1.
template <int N>
void paired_nibbles(Stored in, uint8_t* __restrict codes) {
  uint16_t pairs[N];
  _Pragma("GCC unroll 1") for (int j = 0; j < N; j++) pairs[j] = (in[j] | in[j] << 4) & 0x0f0f;
  std::memcpy(codes, pairs, sizeof pairs);
}

// In each 32 bytes, byte j holds four two-bit codes, 32 apart.
inline void crumbs(Stored in, uint8_t* __restrict codes) {
  for (int strip = 0; strip < 8; strip++)
    for (int j = 0; j < 32; j++) codes[32 * strip + j] = in[strip / 4 * 32 + j] >> strip % 4 * 2 & 3;
}

// Bit s of byte j belongs to code 32s + j.
inline void add_strip_bits(Stored in, int place, uint8_t* __restrict codes) {
  for (int strip = 0; strip < 8; strip++)
    for (int j = 0; j < 32; j++) codes[32 * strip + j] |= in[j] & uint8_t(1 << strip) ? 1 << place : 0;
}

inline void q8_0(Stored in, Block& out) {
  std::memcpy(out.halves, in, 2);
  std::memcpy(out.codes, in + 2, 32);
}

template <int Halves>
void q4(Stored in, Block& out) {
  std::memcpy(out.halves, in, 2 * Halves);
  split_nibbles<16>(in + 2 * Halves, out.codes);
}

template <int Halves>
void q5(Stored in, Block& out) {
  std::memcpy(out.halves, in, 2 * Halves);
  split_nibbles<16>(in + 2 * Halves + 4, out.codes);
  for (int j = 0; j < 32; j++) out.codes[j] |= (in[2 * Halves + j / 8] >> j % 8 & 1) << 4;
}

inline void q2_k(Stored in, Block& out) {
  std::memcpy(out.bytes, in, 16);
  crumbs(in + 16, out.codes);
  std::memcpy(out.halves, in + 80, 4);
}

inline void q3_k(Stored in, Block& out) {
  crumbs(in + 32, out.codes);
  add_strip_bits(in, 2, out.codes);
  for (int j = 0; j < 16; j++)
    out.bytes[j] = ((in[96 + j % 8] >> j / 8 * 4 & 15) | (in[104 + j % 4] >> j / 4 * 2 & 3) << 4) - 32;
  std::memcpy(out.halves, in + 108, 2);
}

template <bool FifthBit>
void q4_k(Stored in, Block& out) {
  std::memcpy(out.halves, in, 4);
  std::memcpy(out.bytes, in + 4, 12);
  for (int pair = 0; pair < 4; pair++) split_nibbles<32>(in + (FifthBit ? 48 : 16) + 32 * pair, out.codes + 64 * pair);
  if (FifthBit) add_strip_bits(in + 16, 4, out.codes);
}

inline void q6_k(Stored in, Block& out) {
  uint8_t high[256];
  crumbs(in + 128, high);
  for (int half = 0; half < 2; half++) split_nibbles<64>(in + 64 * half, out.codes + 128 * half);
  for (int j = 0; j < 256; j++) out.codes[j] |= high[j] << 4;
  std::memcpy(out.bytes, in + 192, 16);
  std::memcpy(out.halves, in + 208, 2);
}

inline void iq4_xs(Stored in, Block& out) {
  std::memcpy(out.halves, in, 2);
  for (int j = 0; j < 8; j++) {
    out.bytes[j] = ((in[4 + j / 2] >> j % 2 * 4 & 15) | (in[2 + j / 4] >> j % 4 * 2 & 3) << 4) - 32;
    split_nibbles<16>(in + 8 + 16 * j, out.codes + 32 * j);
  }
}

inline void mxfp4(Stored in, Block& out) {
  out.bytes[0] = in[0];
  split_nibbles<16>(in + 1, out.codes);
}

// A stored block of 64 makes two packed blocks.
inline void nvfp4(Stored in, Block& out) {
  std::memcpy(out.bytes, in, 4);
  for (int j = 0; j < 4; j++) split_nibbles<8>(in + 4 + 8 * j, out.codes + 16 * j);
}

// A scale, then codes from each byte's lowest bits up.
template <int Bits, int Codes>
void in_order(Stored in, Block& out) {
  constexpr int kEach = 8 / Bits;
  static constexpr auto kCodes = [] {
    std::array<std::array<uint8_t, kEach>, 256> codes = {};
    for (int byte = 0; byte < 256; byte++)
      for (int i = 0; i < kEach; i++) codes[byte][i] = byte >> i * Bits & ((1 << Bits) - 1);
    return codes;
  }();
  std::memcpy(out.halves, in, 2);
  for (int j = 0; j < Codes / kEach; j++) std::memcpy(out.codes + j * kEach, &kCodes[in[2 + j]], kEach);
}

inline void tq2_0(Stored in, Block& out) {
  crumbs(in, out.codes);
  std::memcpy(out.halves, in + 64, 2);
}

// Byte j is a fraction of 256, whose digits in base three are codes j, j + N and so on.
template <int N, int Digits>
void trits(Stored in, uint8_t* __restrict codes) {
  for (int digit = 0, power = 1; digit < Digits; digit++, power *= 3)
    for (int j = 0; j < N; j++) codes[digit * N + j] = uint8_t(in[j] * power) * 3 >> 8;
}

inline void tq1_0(Stored in, Block& out) {
  trits<32, 5>(in, out.codes);
  trits<16, 5>(in + 32, out.codes + 160);
  trits<4, 4>(in + 48, out.codes + 240);
  std::memcpy(out.halves, in + 52, 2);
}

// Grid formats keep their indices. A strip's codes begin with the row's four bytes of each of its vectors.

template <class T>
T number(const uint8_t* in) {
  T value;
  std::memcpy(&value, in, sizeof value);
  return value;
}

// From a byte of signs for each eight columns to the order of weights/layout.h. If `Implied`, each eighth sign is the
// one that makes the number of minus signs even.
template <bool Implied>
void spread_signs(uint32_t signs, uint8_t* out) {
  static constexpr auto kSpread = [] {
    std::array<uint32_t, 256> spread = {};
    for (unsigned byte = 0; byte < 256; byte++) {
      const unsigned eight = Implied ? (byte & 127) | std::popcount(byte & 127) % 2 << 7 : byte;
      for (int i = 0; i < 8; i++) spread[byte] |= (eight >> i & 1) << (i % 4 * 8 + i / 4 * 4);
    }
    return spread;
  }();
  uint32_t word = 0;
  for (int i = 0; i < 4; i++) word |= kSpread[signs >> i * (Implied ? 7 : 8) & 255] << i;
  std::memcpy(out, &word, 4);
}

inline void set_nibble(uint8_t* bytes, int index, int value) {
  bytes[index / 2] = index % 2 ? bytes[index / 2] | value << 4 : value;
}

// A strip's indices, and a word of four times seven signs below its scale.
template <int Indices>
void xxs_strip(const uint8_t* indices, const uint8_t* word, int strip, Block& out) {
  std::memcpy(out.codes + 32 * strip, indices, Indices);
  spread_signs<true>(number<uint32_t>(word), out.codes + 32 * strip + Indices);
  set_nibble(out.bytes, strip, word[3] >> 4);
}

inline void iq3_xxs(Stored in, Block& out) {
  std::memcpy(out.halves, in, 2);
  for (int strip = 0; strip < 8; strip++) xxs_strip<8>(in + 2 + 8 * strip, in + 66 + 4 * strip, strip, out);
}

inline void iq2_xxs(Stored in, Block& out) {
  std::memcpy(out.halves, in, 2);
  for (int strip = 0; strip < 8; strip++) xxs_strip<4>(in + 2 + 8 * strip, in + 6 + 8 * strip, strip, out);
}

template <int Indices, int SignsAt, int HighAt, int ScalesAt, int ScaleBytes>
void with_every_sign(Stored in, Block& out) {
  std::memcpy(out.halves, in, 2);
  std::memcpy(out.bytes, in + ScalesAt, ScaleBytes);
  std::memcpy(out.bytes + ScaleBytes, in + HighAt, 8);
  for (int strip = 0; strip < 8; strip++) {
    std::memcpy(out.codes + 32 * strip, in + 2 + Indices * strip, Indices);
    spread_signs<false>(number<uint32_t>(in + SignsAt + 4 * strip), out.codes + 32 * strip + Indices);
  }
}

inline void iq3_s(Stored in, Block& out) { with_every_sign<8, 74, 66, 106, 4>(in, out); }
inline void iq2_s(Stored in, Block& out) { with_every_sign<4, 34, 66, 74, 8>(in, out); }

// Packed as IQ2_S is, with the top bit of every index clear.
inline void iq2_xs(Stored in, Block& out) {
  std::memcpy(out.halves, in, 2);
  std::memcpy(out.bytes, in + 66, 8);
  for (int strip = 0; strip < 8; strip++) {
    uint32_t signs = 0, high = 0;
    for (int i = 0; i < 4; i++) {
      const uint8_t* word = in + 2 + 8 * strip + 2 * i;
      out.codes[32 * strip + i] = word[0];
      high |= (word[1] & 1) << 2 * i, signs |= word[1] >> 1 << 7 * i;
    }
    out.bytes[8 + strip] = high;
    spread_signs<true>(signs, out.codes + 32 * strip + 4);
  }
}

// In both IQ1 formats, the sign of the shift becomes the twelfth bit of an index.
inline void iq1_s(Stored in, Block& out) {
  std::memcpy(out.halves, in, 2);
  for (int strip = 0; strip < 8; strip++) {
    const int word = number<uint16_t>(in + 34 + 2 * strip);
    std::memcpy(out.codes + 32 * strip, in + 2 + 4 * strip, 4);
    set_nibble(out.bytes, strip, word >> 12 & 7);
    for (int i = 0; i < 4; i++) set_nibble(out.bytes + 4, 4 * strip + i, (word >> 3 * i & 7) | word >> 15 << 3);
  }
}

inline void iq1_m(Stored in, Block& out) {
  out.halves[0] = 0;
  for (int quarter = 0; quarter < 4; quarter++) {
    const int word = number<uint16_t>(in + 48 + 2 * quarter);
    out.halves[0] |= word >> 12 << 4 * quarter;
    for (int i = 0; i < 4; i++) set_nibble(out.bytes, 4 * quarter + i, word >> 3 * i & 7);
  }
  std::memcpy(out.bytes + 8, in + 32, 16);
  for (int strip = 0; strip < 8; strip++) std::memcpy(out.codes + 32 * strip, in + 4 * strip, 4);
}

// Safetensors formats: the block's fields, then its codes in order.
template <int Halves, int Bytes, int Codes>
void paired(Stored in, Block& out) {
  std::memcpy(out.halves, in, 2 * Halves);
  std::memcpy(out.bytes, in + 2 * Halves, Bytes);
  paired_nibbles<Codes / 2>(in + 2 * Halves + Bytes, out.codes);
}

}  // namespace stoker::unpackers
