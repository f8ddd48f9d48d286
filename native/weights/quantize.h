// Rounding floats into stored blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace stoker {

struct Quantizer {
  const char* format;
  int block_size, block_bytes;
  // `importance` has one entry for each weight of the block, or is null.
  void (*round_block)(const float* values, const float* importance, uint8_t* out);
};

const Quantizer& find_quantizer(const std::string& format);

}  // namespace stoker
