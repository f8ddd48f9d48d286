// Rounding floats into stored blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace stoker {

struct Quantizer {
  const char* format;
  int block_size, block_bytes;
  // `importance` has one entry for each of a row's `row_blocks * block_size` columns, or is null.
  void (*round)(const float* values, const float* importance, size_t row_blocks, size_t blocks, uint8_t* out);
};

// Every instruction set gives the same bytes.
const Quantizer& find_quantizer(const std::string& format);

}  // namespace stoker
