// Builders of the operations that graph/ops/ describes. Each checks its shapes once, here.
#pragma once

#include <optional>

#include "ops/product.h"

namespace stoker::ops {

using Vector = std::vector<float>;

// A pool of equal slots: cache pages, recurrent states or experts. `offset` is one user's place in each.
struct Slots {
  uint8_t* data;
  size_t count, bytes, offset;

  uint8_t* at(int slot) const { return data + slot * bytes + offset; }
  bool has(int slot) const { return slot >= 0 && size_t(slot) < count; }
  bool fit(size_t size) const { return offset % 4 == 0 && bytes % 4 == 0 && offset <= bytes && size <= bytes - offset; }
};

inline bool same_rows(const Buffer& a, const Buffer& b) { return a.wanted == b.wanted; }
inline bool same_shape(const Buffer& a, const Buffer& b) { return same_rows(a, b) && a.width == b.width; }

// A chunk's page table, which must have every page from that of the key `first` to the chunk's end.
inline const int32_t* checked_table(const Batch& batch, int group, size_t chunk, int first, const Slots& pages) {
  const int end = batch.chunks[chunk].position + batch.chunks[chunk].count;
  require(group < batch.table_groups && end <= int64_t(batch.table_width) * kPageTokens,
          "a page table is missing or too short");
  const int32_t* table = batch.table(group, chunk);
  for (int page = first / kPageTokens; page * kPageTokens < end; page++)
    require(pages.has(table[page]), "a page is outside the cache");
  return table;
}

// linear.cpp
// A negative token leaves its row as the caller filled it.
Op embed(Weights table, float scale, Buffer out);
// Each token plus 1, with `stand_in` for a negative one.
Op token_ids(int stand_in, Buffer out);
Op linear(Buffer in, std::vector<Weights> weights, std::vector<Buffer> outs);
Op gated_linear(Buffer in, Weights gate, Weights up, Gating gating, Buffer out);
// Each head of `in` has a matrix of its own.
Op head_linear(Buffer in, std::vector<Weights> weights, Buffer out);
struct LowRank {
  Weights down, up;
};
// out += up * (down * in), for each row with the pair of its own adapter.
Op low_rank(Buffer in, std::vector<std::optional<LowRank>> adapters, Buffer out);

// rowwise.cpp
Op rms_norm(Buffer in, Vector weight, float epsilon, Buffer out);
Op layer_norm(Buffer in, Vector weight, Vector bias, float epsilon, Buffer out);
Op clip_length(Buffer in, int size, float limit, Buffer out);
Op clamp(Buffer in, float least, float most, Buffer out);
Op scale(Buffer in, Vector factors, Buffer out);
Op activate(Buffer in, Gating activation, Buffer out);
Op add(Buffer a, Buffer b, float b_scale, Buffer out);
// `gates` may have one column, which then gates the whole row.
Op gate(Buffer gates, Buffer ups, Gating gating, Buffer out);
Op dot(Buffer a, Buffer b, Buffer out);
Op sum_parts(Buffer in, Buffer out);
Op softmax_mix(std::vector<Buffer> ins, Vector query, Buffer out);
// `order` counts through the columns of `ins`, side by side. It suits long runs, and `gather_columns` short ones.
Op arrange(std::vector<Buffer> ins, std::vector<int32_t> order, Buffer out);
Op select_wanted(Buffer in, Buffer out);
Op gather_columns(Buffer in, std::vector<int32_t> order, Buffer out);

// rope.cpp
Op rope_angles(Vector frequencies, std::vector<int32_t> axes, float scale, Buffer out);
Op rope(Buffer in, Buffer angles, int head_size, bool interleaved, Buffer out);
// out = in + the row of `table` for the position along `axis`. Its last row serves every later position.
Op add_positions(Buffer in, Slots table, int axis, Buffer out);
Op scale_by_position(Buffer in, float strength, int period, int shift, bool smooth, Buffer out);

// attention.cpp
struct AttentionShape {
  int head_size;
  float scale;
  int group;   // Whose page tables to use.
  int window;  // 0 for none.
  bool chunked;
  CacheType cache;
  bool stores = true;   // Or an earlier operation has stored these keys and values.
  bool causal = false;  // Even in a chunk that is not.
};
// A query's bias for a key is its `weights` times that distance's column of `table`, [weight][distance].
struct RelativeBias {
  Buffer weights, sinks;
  Vector table;
};
// A query sees only the `chosen` blocks of `size` keys, in ascending order, and its own unfinished one.
struct Blocks {
  Buffer chosen;
  int size;
};
// The queries may be those of the wanted rows alone.
Op attention(Buffer queries, Buffer keys, Buffer values, AttentionShape shape, Vector sinks,
             std::optional<RelativeBias> relative, std::optional<Blocks> blocks, Slots pages, Buffer out);
// Each chunk is a whole sequence, whose tokens see those up to `radius` away, or all if it is 0. Nothing is kept.
Op encoder_attention(Buffer queries, Buffer keys, Buffer values, int head_size, float scale, int radius, Buffer out);

// indexer.cpp
// Stores the key of each block's last token, and chooses the finished blocks with the highest sums of relu(query .
// key).
Op choose_blocks(Buffer queries, Buffer keys, int group, Slots pages, Blocks out);

// experts.cpp
enum class Routing { kSoftmaxOfChosen, kSoftmaxOfAll, kSigmoid };
// With `biases`, it chooses by sigmoid + bias within the best groups, and divides by the sum plus any `epsilon`.
struct Router {
  Routing routing;
  Vector scales, biases;
  int groups, kept_groups;
  std::optional<float> epsilon;
};
// A row of `out` is the chosen experts, best first, then their weights.
Op route(Buffer logits, Router router, Buffer out);
struct ExpertPart {
  const Matrix* matrix;
  size_t offset;
};
struct ExpertStore {
  ExpertPart gate, up, down;
  Slots blobs;
  std::span<const int32_t> slots;  // For each expert. May change between runs.
};
Op experts(Buffer in, Buffer routes, ExpertStore store, Gating gating, bool weigh_inputs, Buffer out,
           std::optional<Slots> tallies);

// tally.cpp
// A tally is a count of rows, then the sum of each column's squares. Returns its end.
// Each expert has two, in its slot of `tallies`: of its inputs, then of its down matrix's.
double* add_squares(const float* row, int width, double* tally);
Op tally(Buffer in, Slots sums);

// recurrent.cpp
// `taps` is [tap][channel], oldest first.
Op causal_conv(Buffer in, Vector taps, Vector bias, bool silu, Slots states, Buffer out);
struct DeltaInputs {
  Buffer queries, keys, values, decays;
};
struct Decay {
  int key_size;
  Vector rates, biases;
};
Op delta_rule(DeltaInputs in, Buffer betas, Decay decay, Slots states, Buffer out);
Op selective_scan(DeltaInputs in, Decay decay, Vector skips, Slots states, Buffer out);

}  // namespace stoker::ops
