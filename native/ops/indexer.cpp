// Sparse attention's index: which blocks of keys each token is to see.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/ops.h"

namespace stoker::ops {

Op choose_blocks(Buffer queries, Buffer keys, int group, Slots pages, Blocks out) {
  const int size = keys.width, most = out.chosen.width;
  require(!queries.wanted && !keys.wanted && !out.chosen.wanted && queries.width % size == 0 && group >= 0,
          "an index does not fit its inputs");
  require(out.size > 0 && kPageTokens % out.size == 0, "a page must hold whole blocks");
  const int blocks_each = kPageTokens / out.size;
  require(pages.fit(sizeof(float) * blocks_each * size), "an index does not fit in a page");
  const auto key_of = [=](const int32_t* table, int block) {
    return reinterpret_cast<float*>(pages.at(table[block / blocks_each])) + block % blocks_each * size;
  };

  return [=](const Step& step) {
    const Batch& batch = step.batch;
    for (size_t index = 0; index < batch.chunks.size(); index++) {
      const Chunk& chunk = batch.chunks[index];
      const int32_t* table = checked_table(batch, group, index, 0, pages);
      for (int i = 0; i < chunk.count; i++)
        if (const int position = chunk.position + i; (position + 1) % out.size == 0)
          std::copy_n(keys.row(chunk.row + i), size, key_of(table, position / out.size));
    }
    step.pool.run(step.rows(queries), [&](int row) {
      const size_t index = batch.chunk_of(row);
      const int finished = (batch.chunks[index].position + row - batch.chunks[index].row + 1) / out.size;
      std::vector<int> blocks(finished);
      std::iota(blocks.begin(), blocks.end(), 0);
      if (finished > most) {
        std::vector<float> scores(finished);
        for (int block : blocks) {
          const float* key = key_of(batch.table(group, index), block);
          // std::max gives its first argument for a NaN, so the scores can always be ordered.
          for (int at = 0; at < queries.width; at += size)
            scores[block] += std::max(0.f, step.kernels.dot(queries.row(row) + at, key, size));
        }
        std::ranges::nth_element(blocks, blocks.begin() + most, [&](int a, int b) {
          return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
        });
        blocks.resize(most);
        std::ranges::sort(blocks);
      }
      std::fill(std::ranges::copy(blocks, out.chosen.row(row)).out, out.chosen.row(row + 1), INFINITY);
    });
  };
}

}  // namespace stoker::ops
