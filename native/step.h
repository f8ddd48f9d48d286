// What every operation gets: the batch, the threads, the kernels and scratch memory.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "kernels.h"
#include "thread_pool.h"

namespace stoker {

// One sequence's run of rows in the batch.
struct Chunk {
  int32_t row, count, position;
  int32_t state;    // Its slot of recurrent state.
  int32_t adapter;  // -1 for none.
  int32_t causal;
};

// After `row`, copy its sequence's recurrent state into `slot`.
struct Snapshot {
  int32_t row, slot;
};

struct Batch {
  std::span<const int32_t> tokens;
  std::span<const Chunk> chunks;
  std::span<const int32_t> wanted;
  std::span<const Snapshot> snapshots;
  // [group][chunk][table_width] page numbers.
  const int32_t* tables = nullptr;
  int table_groups = 0, table_width = 0;
  // [3][token] positions for rope, where they are not the tokens' places in their sequences.
  const int32_t* rope_positions = nullptr;

  const int32_t* table(int group, size_t chunk) const { return tables + (group * chunks.size() + chunk) * table_width; }
  size_t chunk_of(int row) const { return std::ranges::upper_bound(chunks, row, {}, &Chunk::row) - chunks.begin() - 1; }
};

// Memory that lasts for one operation and is reused by the next.
class Scratch {
 public:
  template <class T>
  T* take(size_t count) {
    if (used_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[used_++];
    if (const size_t bytes = (count * sizeof(T) / 64 + 1) * 64; bytes > block.bytes) {
      block = {};
      block.data.reset(std::aligned_alloc(64, bytes));
      if (!block.data) throw std::bad_alloc();
      block.bytes = bytes;
    }
    return static_cast<T*>(block.data.get());
  }
  void reset() { used_ = 0; }

 private:
  struct Free {
    void operator()(void* data) const { std::free(data); }
  };
  struct Block {
    std::unique_ptr<void, Free> data;
    size_t bytes = 0;
  };
  std::vector<Block> blocks_;
  size_t used_ = 0;
};

// Floats, [row][width]: a row for each token, or for each wanted token.
struct Buffer {
  float* data;
  int capacity, width;
  bool wanted;

  float* row(size_t index) const { return data + index * width; }
};

struct Step {
  const Batch& batch;
  ThreadPool& pool;
  const Kernels& kernels;
  Scratch& scratch;
  Streams streams = {};

  int rows(const Buffer& buffer) const { return int(buffer.wanted ? batch.wanted.size() : batch.tokens.size()); }

  // Calls body(row) for each, on several threads only if there is enough work, given `cost` floats a row.
  template <class Body>
  void each_row(int rows, int cost, const Body& body) const {
    const int run = std::max(1, 8192 / cost);
    pool.run((rows + run - 1) / run, [&](int task) {
      for (int row = task * run; row < std::min(rows, (task + 1) * run); row++) body(row);
    });
  }
};

using Op = std::function<void(const Step&)>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace stoker
