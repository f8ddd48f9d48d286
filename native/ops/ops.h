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

// linear.cpp
// A negative token leaves its row as the caller filled it.
Op embed(Weights table, float scale, Buffer out);
Op linear(Buffer in, std::vector<Weights> weights, std::vector<Buffer> outs);
Op gated_linear(Buffer in, Weights gate, Weights up, Gating gating, Buffer out);
struct LowRank {
  Weights down, up;
};
// out += up * (down * in), for each row with the pair of its own adapter.
Op low_rank(Buffer in, std::vector<std::optional<LowRank>> adapters, Buffer out);

// rowwise.cpp
Op rms_norm(Buffer in, Vector weight, float epsilon, Buffer out);
Op layer_norm(Buffer in, Vector weight, Vector bias, float epsilon, Buffer out);
Op activate(Buffer in, Activation activation, Buffer out);
Op add(Buffer a, Buffer b, float b_scale, Buffer out);
// `gates` may have one column, which then gates the whole row.
Op gate(Buffer gates, Buffer ups, Gating gating, Buffer out);
Op select_wanted(Buffer in, Buffer out);
Op gather_columns(Buffer in, std::vector<int32_t> order, Buffer out);

// rope.cpp
Op rope_angles(Vector frequencies, std::vector<int32_t> axes, float scale, Buffer out);
Op rope(Buffer in, Buffer angles, int head_size, bool interleaved, Buffer out);
// out = in + the row of `table` for the position along `axis`. Its last row serves every later position.
Op add_positions(Buffer in, Slots table, int axis, Buffer out);
// out = in * (1 + strength * log(1 + floor((position + shift) / period)))
Op scale_by_position(Buffer in, float strength, int period, int shift, Buffer out);

// attention.cpp
struct AttentionShape {
  int head_size;
  float scale;
  int group;   // Whose page tables to use.
  int window;  // 0 for none.
  bool chunked;
  CacheType cache;
};
Op attention(Buffer queries, Buffer keys, Buffer values, AttentionShape shape, Vector sinks, Slots pages, Buffer out);
// Each chunk is a whole sequence, whose tokens see those up to `radius` away, or all if it is 0. Nothing is kept.
Op encoder_attention(Buffer queries, Buffer keys, Buffer values, int head_size, float scale, int radius, Buffer out);

// experts.cpp
enum class Routing { kSoftmaxOfChosen, kSoftmaxOfAll, kSigmoid };
// A row of `out` is the chosen experts, best first, then their weights.
Op route(Buffer logits, Routing routing, Buffer out);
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
Op causal_conv(Buffer in, Vector taps, Slots states, Buffer out);
struct DeltaInputs {
  Buffer queries, keys, values, decays, betas;
};
Op delta_rule(DeltaInputs in, int key_size, Vector decay_rates, Vector decay_biases, Slots states, Buffer out);

}  // namespace stoker::ops
