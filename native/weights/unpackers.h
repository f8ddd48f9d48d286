// One unpacker for each stored integer format: a row's block in, its fields and one byte a code out.
#pragma once

#include <cstdint>
#include <cstring>

namespace stoker::unpackers {

struct Block {
  uint16_t halves[2];
  uint8_t bytes[16];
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

// Safetensors formats: the block's fields, then its codes in order.
template <int Halves, int Bytes, int Codes>
void paired(Stored in, Block& out) {
  std::memcpy(out.halves, in, 2 * Halves);
  std::memcpy(out.bytes, in + 2 * Halves, Bytes);
  paired_nibbles<Codes / 2>(in + 2 * Halves + Bytes, out.codes);
}

}  // namespace stoker::unpackers
