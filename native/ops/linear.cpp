#include <algorithm>

#include "ops/ops.h"

namespace stoker::ops {
namespace {

void require_maps(const Weights& weights, const Buffer& in, const Buffer& out) {
  require(weights.matrix->columns == in.width && weights.matrix->rows == out.width && same_rows(in, out),
          "a matrix does not fit its input and output");
}

}  // namespace

Op embed(Weights table, float scale, Buffer out) {
  require(table.matrix->columns == out.width && !out.wanted, "the embeddings do not fit their output");
  return [=](const Step& step) {
    for (int token : step.batch.tokens) require(token < table.matrix->rows, "a token is outside the vocabulary");
    step.each_row(step.rows(out), 4 * out.width, [&](int row) {
      const int token = step.batch.tokens[row];
      if (token < 0) return;
      float* values = out.row(row);
      step.kernels.decode_row[table.matrix->layout](table.panel(token / kPanelRows), table.grid(), out.width,
                                                    token % kPanelRows, values);
      const float factor = table.scales() ? table.scales()[token] * scale : scale;
      for (int i = 0; i < out.width; i++) values[i] *= factor;
    });
  };
}

Op token_ids(int stand_in, Buffer out) {
  require(out.width == 1 && !out.wanted, "a token is one number");
  return [=](const Step& step) {
    std::ranges::transform(step.batch.tokens, out.data,
                           [&](int token) { return float(1 + (token < 0 ? stand_in : token)); });
  };
}

Op linear(Buffer in, std::vector<Weights> weights, std::vector<Buffer> outs) {
  require(weights.size() == outs.size(), "each matrix needs one output");
  for (size_t i = 0; i < outs.size(); i++) require_maps(weights[i], in, outs[i]);
  const bool quantize = std::ranges::any_of(weights, [](auto& each) { return is_integer(*each.matrix); });
  return [=](const Step& step) {
    const int tokens = step.rows(in);
    const Inputs inputs = prepare_inputs(step, in.data, tokens, in.width, quantize);
    Product* products = step.scratch.take<Product>(outs.size());
    for (size_t i = 0; i < outs.size(); i++)
      products[i] = {.weights = weights[i], .inputs = inputs, .tokens = tokens, .out = outs[i].data};
    multiply(step, {products, outs.size()});
  };
}

Op gated_linear(Buffer in, Weights gate, Weights up, Gating gating, Buffer out) {
  require_maps(gate, in, out), require_maps(up, in, out);
  return [=](const Step& step) {
    const int tokens = step.rows(in);
    const Inputs inputs =
        prepare_inputs(step, in.data, tokens, in.width, is_integer(*gate.matrix) || is_integer(*up.matrix));
    const Product product = {gate, up, gating, inputs, tokens, out.data};
    multiply(step, {&product, 1});
  };
}

Op head_linear(Buffer in, std::vector<Weights> weights, Buffer out) {
  const int heads = int(weights.size());
  require(heads > 0 && in.width % heads == 0 && out.width % heads == 0, "each head needs one matrix");
  const int columns = in.width / heads, rows = out.width / heads;
  for (const Weights& each : weights)
    require_maps(each, {nullptr, 0, columns, in.wanted}, {nullptr, 0, rows, out.wanted});
  const bool quantize = std::ranges::any_of(weights, [](auto& each) { return is_integer(*each.matrix); });
  return [=](const Step& step) {
    const int tokens = step.rows(in), count = tokens * heads;
    const Inputs by_token = prepare_inputs(step, in.data, count, columns, quantize);
    const Inputs by_head = {step.scratch.take<const void*>(count), step.scratch.take<const void*>(count)};
    for (int i = 0; i < count; i++) {
      const int place = i % heads * tokens + i / heads;
      by_head.floats[place] = by_token.floats[i];
      if (quantize) by_head.quantized[place] = by_token.quantized[i];
    }
    Product* products = step.scratch.take<Product>(heads);
    for (int head = 0; head < heads; head++)
      products[head] = {.weights = weights[head],
                        .inputs = by_head.from(head * tokens),
                        .tokens = tokens,
                        .out = out.data + head * rows,
                        .out_stride = out.width};
    multiply(step, {products, size_t(heads)});
  };
}

Op low_rank(Buffer in, std::vector<std::optional<LowRank>> adapters, Buffer out) {
  for (const auto& pair : adapters)
    if (pair) {
      const Buffer between = {nullptr, 0, pair->down.matrix->rows, in.wanted};
      require_maps(pair->down, in, between), require_maps(pair->up, between, out);
      require(!is_integer(*pair->down.matrix) && !is_integer(*pair->up.matrix), "adapters must be floats");
    }
  return [=](const Step& step) {
    const Batch& batch = step.batch;
    std::vector<std::vector<int>> users(adapters.size());
    for (int row = 0; row < step.rows(in); row++) {
      const int token = in.wanted ? batch.wanted[row] : row;
      const int adapter = batch.chunks[batch.chunk_of(token)].adapter;
      require(adapter < int(adapters.size()), "no such adapter");
      if (adapter >= 0 && adapters[adapter]) users[adapter].push_back(row);
    }
    for (size_t adapter = 0; adapter < adapters.size(); adapter++) {
      const std::vector<int>& rows = users[adapter];
      if (rows.empty()) continue;
      const LowRank& pair = *adapters[adapter];
      const int tokens = int(rows.size()), rank = pair.down.matrix->rows;
      step.scratch.reset();
      const Inputs inputs = {step.scratch.take<const void*>(tokens)};
      for (int i = 0; i < tokens; i++) inputs.floats[i] = in.row(rows[i]);
      float* low = step.scratch.take<float>(size_t(tokens) * rank);
      float* changes = step.scratch.take<float>(size_t(tokens) * out.width);
      const Product down = {.weights = pair.down, .inputs = inputs, .tokens = tokens, .out = low};
      const Product up = {.weights = pair.up,
                          .inputs = prepare_inputs(step, low, tokens, rank, false),
                          .tokens = tokens,
                          .out = changes};
      multiply(step, {&down, 1}), multiply(step, {&up, 1});
      step.each_row(tokens, out.width, [&](int i) {
        for (int column = 0; column < out.width; column++)
          out.row(rows[i])[column] += changes[size_t(i) * out.width + column];
      });
    }
  };
}

}  // namespace stoker::ops
