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

// Left to itself, the compiler adds biases one at a time.
using FourFloats = float __attribute__((vector_size(16)));

int divide_up(int count, int size) { return (count + size - 1) / size; }

void prefetch_to_write(const float* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw %0" ::"m"(*address));  // For the baseline, the builtin would only read.
#else
  __builtin_prefetch(address, 1);
#endif
}

// Each node of memory has an equal run of every matrix's panels, which backends/cpu/numa.py puts there. A run is taken
// in bundles. Bundle b is its panels b, b + bundles, b + 2 * bundles and so on, so that a thread going from one to the
// next follows several long streams.
struct Tasks {
  int end;  // Of this run's tasks, among all.
  const Product* product;
  int first_panel, panels, bundles, bundles_each, per_token_block, tokens_each;
};

struct Piece {
  int panel, step, panels, first, tokens, ahead;
};

void sum_piece(const Kernels& kernels, const Product& product, const Weights& weights, const Piece& piece,
               float* __restrict sums) {
  const Matrix& matrix = *weights.matrix;
  const Panels panels = {weights.panel(piece.panel),
                         piece.step * matrix.panel_bytes(),
                         piece.panels,
                         matrix.columns,
                         weights.grid(),
                         piece.ahead};
  kernels.multiply[matrix.layout](panels, product.inputs.rows_for(matrix) + piece.first, piece.tokens, sums);
  const auto apply = [&](auto change) {
    float* sum = sums;
    for (int p = 0; p < piece.panels; p++)
      for (int t = 0; t < piece.tokens; t++)
        for (int i = 0; i < kPanelRows; i++)
          change(*sum++, piece.first + t, (piece.panel + p * piece.step) * kPanelRows + i);
  };
  if (const float* scales = weights.scales()) apply([&](float& sum, int, int row) { sum *= scales[row]; });
  if (const float* scales = product.input_scales) apply([&](float& sum, int token, int) { sum *= scales[token]; });
  if (const float* biases = weights.biases())
    for (int p = 0; p < piece.panels; p++) {
      FourFloats own[kPanelRows / 4], lanes;
      std::memcpy(own, biases + (piece.panel + p * piece.step) * kPanelRows, sizeof own);
      for (int t = 0; t < piece.tokens; t++)
        for (const FourFloats& bias : own) {
          std::memcpy(&lanes, sums, sizeof lanes);
          lanes += bias;
          std::memcpy(sums, &lanes, sizeof lanes), sums += 4;
        }
    }
}

void run_piece(const Kernels& kernels, const Product& product, const Piece& piece) {
  alignas(64) float sums[kTaskTokens * kPanelRows], ups[kTaskTokens * kPanelRows];
  const size_t rows = product.weights.matrix->rows, stride = product.out_stride ? product.out_stride : rows;
  // Another core last read these lines, and claiming the next task would wait until they are ours.
  if (piece.tokens == 1)
    for (int p = 0; p < piece.panels; p++)
      prefetch_to_write(product.out + piece.first * stride + size_t(piece.panel + p * piece.step) * kPanelRows);
  sum_piece(kernels, product, product.weights, piece, sums);
  if (product.up.matrix) {
    const bool gates_itself = product.up.memory == product.weights.memory;
    if (!gates_itself) sum_piece(kernels, product, product.up, piece, ups);
    kernels.gate(product.gating, sums, gates_itself ? sums : ups, piece.panels * piece.tokens * kPanelRows, sums);
  }
  const float* sum = sums;
  for (int p = 0; p < piece.panels; p++) {
    const size_t row = size_t(piece.panel + p * piece.step) * kPanelRows, left = rows - row;
    float* out = product.out + piece.first * stride + row;
    for (int t = 0; t < piece.tokens; t++, out += stride, sum += kPanelRows) {
      if (left >= kPanelRows)
        std::memcpy(out, sum, kPanelRows * sizeof(float));
      else
        std::memcpy(out, sum, left * sizeof(float));
    }
  }
}

// `company` is how many products share the phase.
Tasks tasks_of(const Step& step, const Product& product, size_t company, int node, int first_task) {
  const Matrix& matrix = *product.weights.matrix;
  const int first = matrix.panels() * node / step.pool.nodes();
  const int panels = matrix.panels() * (node + 1) / step.pool.nodes() - first;
  const int blocks = divide_up(product.tokens, kTaskTokens);
  const int tokens_each = blocks ? divide_up(divide_up(product.tokens, blocks), 4) * 4 : 4;
  // The panels that make kTasksEach tasks for every thread.
  const int64_t fair_share = int64_t(matrix.panels()) * company / (kTasksEach * step.pool.threads());
  const int streams =
      product.tokens <= kStreamedTokens ? int(std::clamp<int64_t>(fair_share, 1, step.streams.count)) : 1;
  const int64_t panel_work = int64_t(kPanelRows) * matrix.columns * (tokens_each / 4) * (product.up.matrix ? 2 : 1);
  const int bundles = divide_up(panels, streams);
  const int bundles_each = int(std::max<int64_t>(1, std::min(kTaskWork / panel_work, fair_share) / streams));
  const int per_token_block = divide_up(bundles, bundles_each);
  const int end = first_task + divide_up(product.tokens, tokens_each) * per_token_block;
  return {end, &product, first, panels, bundles, bundles_each, per_token_block, tokens_each};
}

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
  Tasks *const tasks = step.scratch.take<Tasks>(step.pool.nodes() * products.size()), *end = tasks;
  int count = 0;
  for (int node = 0; node < step.pool.nodes(); node++)
    for (const Product& product : products)
      count = (*end++ = tasks_of(step, product, products.size(), node, count)).end;
  step.pool.run(count, [&](int task) {
    const Tasks* own = std::upper_bound(tasks, end, task, [](int i, auto& t) { return i < t.end; });
    if (own != tasks) task -= own[-1].end;
    const int first = task / own->per_token_block * own->tokens_each;
    const int begin = task % own->per_token_block * own->bundles_each;
    for (int bundle = begin; bundle < std::min(begin + own->bundles_each, own->bundles); bundle++)
      run_piece(step.kernels, *own->product,
                {own->first_panel + bundle, own->bundles, divide_up(own->panels - bundle, own->bundles), first,
                 std::min(own->tokens_each, own->product->tokens - first), step.streams.ahead});
  });
}

}  // namespace stoker
