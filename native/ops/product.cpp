#include "ops/product.h"

#include <algorithm>
#include <cstring>

namespace stoker {
namespace {

// A task's sums, and the activations that it reads, stay in the second-level cache.
constexpr int kTaskTokens = 256;
// A task has at least this many multiply-adds, so that claiming it costs little.
constexpr int kTaskWork = 65536;
// Unless that would leave a thread fewer tasks than this, and nothing to even out.
constexpr int kTasksEach = 4;

struct Tasks {
  int end;  // Of this product's tasks, among all.
  int panels_each, per_token_block, tokens_each;
};

void sum_panel(const Kernels& kernels, const Product& product, const Weights& weights, int panel, int first, int tokens,
               float* __restrict sums) {
  const Matrix& matrix = *weights.matrix;
  kernels.multiply[matrix.layout](weights.panel(panel), matrix.columns, product.inputs.rows_for(matrix) + first, tokens,
                                  sums);
  const auto apply = [&](auto change) {
    for (int t = 0; t < tokens; t++)
      for (int i = 0; i < kPanelRows; i++) change(sums[t * kPanelRows + i], first + t, panel * kPanelRows + i);
  };
  if (const float* scales = weights.scales()) apply([&](float& sum, int, int row) { sum *= scales[row]; });
  if (const float* scales = product.input_scales) apply([&](float& sum, int token, int) { sum *= scales[token]; });
  if (const float* biases = weights.biases()) apply([&](float& sum, int, int row) { sum += biases[row]; });
}

void run_panel(const Kernels& kernels, const Product& product, int panel, int first, int tokens) {
  alignas(64) float sums[kTaskTokens * kPanelRows], ups[kTaskTokens * kPanelRows];
  sum_panel(kernels, product, product.weights, panel, first, tokens, sums);
  if (product.up.matrix) {
    sum_panel(kernels, product, product.up, panel, first, tokens, ups);
    kernels.gate(product.gating.activation, product.gating.limit, sums, ups, tokens * kPanelRows, sums);
  }
  const size_t rows = product.weights.matrix->rows, left = rows - panel * kPanelRows;
  float* out = product.out + first * rows + panel * kPanelRows;
  for (int t = 0; t < tokens; t++, out += rows) {
    if (left >= kPanelRows)
      std::memcpy(out, sums + t * kPanelRows, kPanelRows * sizeof(float));
    else
      std::memcpy(out, sums + t * kPanelRows, left * sizeof(float));
  }
}

int divide_up(int count, int size) { return (count + size - 1) / size; }

}  // namespace

Inputs prepare_inputs(const Step& step, const float* data, int rows, int width, bool quantize) {
  Inputs inputs = {step.scratch.take<const void*>(rows)};
  for (int row = 0; row < rows; row++) inputs.floats[row] = data + size_t(row) * width;
  if (!quantize) return inputs;
  // An odd number of cache lines a row keeps a tile's rows in different cache sets.
  const size_t stride = width / kStrip | 1;
  QuantizedStrip* strips = step.scratch.take<QuantizedStrip>(rows * stride);
  inputs.quantized = step.scratch.take<const void*>(rows);
  for (int row = 0; row < rows; row++) inputs.quantized[row] = strips + row * stride;
  step.each_row(rows, width,
                [&](int row) { step.kernels.quantize(data + size_t(row) * width, width, strips + row * stride); });
  return inputs;
}

void multiply(const Step& step, std::span<const Product> products) {
  Tasks* tasks = step.scratch.take<Tasks>(products.size());
  int count = 0;
  for (size_t i = 0; i < products.size(); i++) {
    const Product& product = products[i];
    const Matrix& matrix = *product.weights.matrix;
    const int blocks = divide_up(product.tokens, kTaskTokens);
    const int tokens_each = blocks ? divide_up(divide_up(product.tokens, blocks), 4) * 4 : 4;
    const int64_t panel_work = int64_t(kPanelRows) * matrix.columns * (tokens_each / 4) * (product.up.matrix ? 2 : 1);
    const int64_t fair_share = int64_t(matrix.panels()) * products.size() / (kTasksEach * step.pool.threads());
    const int panels_each = int(std::max<int64_t>(1, std::min(kTaskWork / panel_work, fair_share)));
    const int per_token_block = divide_up(matrix.panels(), panels_each);
    count += divide_up(product.tokens, tokens_each) * per_token_block;
    tasks[i] = {count, panels_each, per_token_block, tokens_each};
  }
  step.pool.run(count, [&](int task) {
    const Tasks* own = std::upper_bound(tasks, tasks + products.size(), task, [](int i, auto& t) { return i < t.end; });
    const Product& product = products[own - tasks];
    if (own != tasks) task -= own[-1].end;
    const int first = task / own->per_token_block * own->tokens_each;
    const int begin = task % own->per_token_block * own->panels_each;
    for (int panel = begin; panel < std::min(begin + own->panels_each, product.weights.matrix->panels()); panel++)
      run_panel(step.kernels, product, panel, first, std::min(own->tokens_each, product.tokens - first));
  });
}

}  // namespace stoker
