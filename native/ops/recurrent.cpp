// Layers with a state in place of a cache. A sequence's state starts from zero at position 0.
#include <algorithm>
#include <cmath>

#include "ops/ops.h"

namespace stoker::ops {
namespace {

constexpr int kMaxTaps = 16;

void check_slots(const Batch& batch, const Slots& states) {
  for (const Chunk& chunk : batch.chunks) require(states.has(chunk.state), "a state is outside the cache");
  for (const Snapshot& snapshot : batch.snapshots)
    require(states.has(snapshot.slot), "a snapshot is outside the cache");
  require(std::ranges::is_sorted(batch.snapshots, {}, &Snapshot::row), "snapshots must be in order");
}

float* state_at(const Slots& states, int slot) { return reinterpret_cast<float*>(states.at(slot)); }

std::span<const Snapshot> snapshots_in(const Batch& batch, const Chunk& chunk) {
  return {std::ranges::lower_bound(batch.snapshots, chunk.row, {}, &Snapshot::row),
          std::ranges::lower_bound(batch.snapshots, chunk.row + chunk.count, {}, &Snapshot::row)};
}

// A head's state is cut into strips of `Columns`, each of which goes through a chunk by itself.
// `strength(row, head, time step)` is how strongly a token is written.
template <int Columns, class Strength, class Advance>
Op recurrence(DeltaInputs in, Decay decay, Slots states, Buffer out, Strength strength, Advance advance) {
  const int heads = in.decays.width, key_size = decay.key_size;
  require(key_size > 0 && in.keys.width % key_size == 0 && heads % (in.keys.width / key_size) == 0 &&
              same_shape(in.queries, in.keys) && same_shape(in.values, out) && !out.wanted && !in.keys.wanted &&
              !in.decays.wanted && decay.rates.size() == size_t(heads) && decay.biases.size() == size_t(heads),
          "a recurrence does not fit its inputs");
  require(out.width % (heads * Columns) == 0, "a recurrence's heads are not whole strips");
  require(states.fit(sizeof(float) * key_size * out.width), "a recurrence's state does not fit its slot");
  const int strips = out.width / Columns, heads_each = heads / (in.keys.width / key_size);

  return [=](const Step& step) {
    const Batch& batch = step.batch;
    check_slots(batch, states);
    const size_t rows = batch.tokens.size(), strip_floats = size_t(key_size) * Columns;
    float* gates = step.scratch.take<float>(2 * heads * rows);
    step.each_row(int(rows), 64 * heads, [&](int row) {
      for (int head = 0; head < heads; head++) {
        const float x = in.decays.row(row)[head] + decay.biases[head], time = x > 20 ? x : std::log1p(std::exp(x));
        float* gate = gates + 2 * (head * rows + row);
        gate[0] = std::exp(decay.rates[head] * time), gate[1] = strength(row, head, time);
      }
    });
    step.pool.run(int(batch.chunks.size()) * strips, [&](int task) {
      const Chunk& chunk = batch.chunks[task / strips];
      const int strip = task % strips, head = strip / (strips / heads), key_at = head / heads_each * key_size;
      float* state = state_at(states, chunk.state) + strip * strip_floats;
      if (chunk.position == 0) std::fill_n(state, strip_floats, 0.f);
      int row = chunk.row;
      const auto advance_to = [&](int end) {
        if (end == row) return;
        advance(step.kernels,
                {in.queries.row(row) + key_at, in.keys.row(row) + key_at, in.values.row(row) + strip * Columns,
                 gates + 2 * (head * rows + row), out.row(row) + strip * Columns, size_t(in.keys.width),
                 size_t(out.width), key_size, end - row},
                head, state);
        row = end;
      };
      for (const Snapshot& snapshot : snapshots_in(batch, chunk)) {
        advance_to(snapshot.row + 1);
        std::copy_n(state, strip_floats, state_at(states, snapshot.slot) + strip * strip_floats);
      }
      advance_to(chunk.row + chunk.count);
    });
  };
}

}  // namespace

Op causal_conv(Buffer in, Vector taps, Vector bias, bool silu, Slots states, Buffer out) {
  const int width = int(taps.size()) / in.width, kept = width - 1;
  require(same_shape(in, out) && !in.wanted && in.data != out.data && taps.size() % in.width == 0 && width >= 1 &&
              width <= kMaxTaps,
          "a convolution does not fit its input, or has more than 16 taps");
  require(bias.empty() || bias.size() == size_t(in.width), "each channel needs one bias");
  require(states.fit(sizeof(float) * kept * in.width), "a convolution's state does not fit its slot");
  return [=](const Step& step) {
    const Batch& batch = step.batch;
    check_slots(batch, states);
    // The state is the last inputs before the chunk, oldest first.
    const auto input = [&](const Chunk& chunk, int row) {
      return row >= chunk.row ? in.row(row) : state_at(states, chunk.state) + size_t(kept + row - chunk.row) * in.width;
    };
    for (const Chunk& chunk : batch.chunks)
      if (chunk.position == 0) std::fill_n(state_at(states, chunk.state), kept * in.width, 0.f);
    step.each_row(step.rows(in), width * in.width, [&](int row) {
      const Chunk& chunk = batch.chunks[batch.chunk_of(row)];
      const float *inputs[kMaxTaps], *weights[kMaxTaps];
      for (int tap = 0; tap < width; tap++)
        inputs[tap] = input(chunk, row - kept + tap), weights[tap] = &taps[tap * in.width];
      step.kernels.convolve(inputs, weights, width, bias.empty() ? nullptr : bias.data(), silu, in.width, out.row(row));
    });
    step.each_row(int(batch.chunks.size()), width * in.width, [&](int index) {
      const Chunk& chunk = batch.chunks[index];
      const auto save = [&](int row, int slot) {
        for (int i = 0; i < kept; i++)
          std::copy_n(input(chunk, row + 1 - kept + i), in.width, state_at(states, slot) + i * in.width);
      };
      for (const Snapshot& snapshot : snapshots_in(batch, chunk)) save(snapshot.row, snapshot.slot);
      save(chunk.row + chunk.count - 1, chunk.state);
    });
  };
}

Op delta_rule(DeltaInputs in, Buffer betas, Decay decay, Slots states, Buffer out) {
  require(same_shape(in.decays, betas), "each head needs one beta");
  return recurrence<kDeltaColumns>(
      in, decay, states, out, [=](int row, int head, float) { return 1 / (1 + std::exp(-betas.row(row)[head])); },
      [](const Kernels& kernels, const DeltaRun& run, int, float* state) { kernels.delta_rule(run, state); });
}

Op selective_scan(DeltaInputs in, Decay decay, Vector skips, Slots states, Buffer out) {
  require(skips.size() == decay.rates.size() && decay.key_size % 2 == 0,
          "a scan needs a skip for each head, and an even state");
  return recurrence<kScanColumns>(
      in, decay, states, out, [](int, int, float time) { return time; },
      [=](const Kernels& kernels, const DeltaRun& run, int head, float* state) {
        kernels.selective_scan(run, skips[head], state);
      });
}

}  // namespace stoker::ops
