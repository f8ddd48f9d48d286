// What an instruction set supplies. Kernels run on one thread and own no memory.
#pragma once

#include <string>
#include <vector>

#include "weights/layout.h"

namespace stoker {

enum class Activation {
  kSilu,
  kGeluTanh,
  kSigmoid,
  kClampedSwiglu,
  kGelu,
  kRelu,
  kIdentity,
  kTanh,
  kSignedSqrt,
  kCappedSwiglu
};

// kTanh is limit * tanh(x / limit). The two kinds of SwiGLU also change the value that they gate.
struct Gating {
  Activation activation;
  float limit, up_limit;

  bool linear() const { return activation != Activation::kClampedSwiglu && activation != Activation::kCappedSwiglu; }
};

constexpr int kPageTokens = 32;
constexpr int kSpanPages = 8;
constexpr int kSpanTokens = kSpanPages * kPageTokens;
constexpr int kMaxHeadSize = 576;

constexpr int padded(int size) { return (size + kPanelRows - 1) / kPanelRows * kPanelRows; }

enum class CacheType { kF16, kF32, kQ8 };
constexpr int kCacheTypes = 3;
// Keys have a few outlying dimensions, so in an int8 cache only this many share a scale.
constexpr int kKeyGroup = 32;

// One KV head's share of a page is panels: keys as [16 tokens][dimension][token], with tokens along the lanes, then
// values as [16 dimensions][token][dimension]. In int8, float scales follow: [token] for values, then [group][token].
constexpr size_t head_page_bytes(int head_size, CacheType type) {
  const size_t elements = size_t(kPageTokens) * (head_size + padded(head_size));
  if (type != CacheType::kQ8) return elements * (type == CacheType::kF32 ? 4 : 2);
  return elements + sizeof(float) * kPageTokens * (1 + (head_size + kKeyGroup - 1) / kKeyGroup);
}

// Softmax attention over some of the keys, not yet divided by `sum`. It is followed in memory by padded(head size)
// weighted values.
struct alignas(16) Partial {
  float max, sum;
  float* values() { return reinterpret_cast<float*>(this + 1); }
  const float* values() const { return reinterpret_cast<const float*>(this + 1); }
  static constexpr size_t bytes(int head_size) { return sizeof(Partial) + sizeof(float) * padded(head_size); }
};

struct SpanQuery {
  const float* query;
  int first, last;  // It sees keys [first, last), counted from the span's start.
  Partial* out;
  const float* biases = nullptr;  // One for each key of the span, added to its scaled score.
};

struct Span {
  // The span's pages, then the next span's first, to prefetch. Those that no query sees may be null.
  const uint8_t* pages[kSpanPages + 1];
  int head_size;
  float scale;
};

// One head's tokens, for a strip of its state's columns. Rows lie `*_stride` floats apart.
struct DeltaRun {
  const float *queries, *keys, *values, *gates;  // A gate is a pair: decay, then beta.
  float* out;
  size_t key_stride, value_stride;
  int key_size, tokens;
};
constexpr int kDeltaColumns = 32, kScanColumns = 16;

constexpr int kStreams = 4, kStreamedTokens = 8;

// With few tokens memory is the limit, and processors differ in how they draw the most from it. No result depends on
// this.
struct Streams {
  int count = kStreams;  // Of distant panels, read side by side.
  int ahead = 1024;      // How many bytes on each is prefetched.
};

struct Panels {
  const uint8_t* first;
  size_t stride;
  int count, columns;
  const uint8_t* grid = nullptr;
  int ahead = Streams().ahead;
};

struct Kernels {
  const char* name;
  // sums[panel][token][16] = each panel times each input: QuantizedStrips for an integer layout, else floats.
  // Several panels may be given for at most kStreamedTokens.
  void (*multiply[kLayoutCount])(const Panels& panels, const void* const* inputs, int tokens, float* sums);
  void (*decode_row[kLayoutCount])(const uint8_t* panel, const uint8_t* grid, int columns, int row, float* out);
  void (*quantize)(const float* in, int size, QuantizedStrip* out);
  void (*rms_norm)(const float* in, const float* weight, int size, float epsilon, float* out);
  void (*layer_norm)(const float* in, const float* weight, const float* bias, int size, float epsilon, float* out);
  void (*activate)(Gating linear, const float* in, int size, float* out);
  void (*gate)(Gating gating, const float* gate, const float* up, int size, float* out);
  float (*dot)(const float* a, const float* b, int size);
  // out = sum of weights[i] * rows[i]
  void (*weighted_sum)(const float* const* rows, const float* weights, int count, int size, float* out);
  void (*store_kv[kCacheTypes])(const float* key, const float* value, int head_size, int slot, uint8_t* page);
  void (*attend[kCacheTypes])(const Span& span, const SpanQuery* queries, int count);
  void (*fold)(Partial& total, const Partial& next, int head_size);
  // out = bias + sum of taps[i] * inputs[i], or its SiLU. The bias may be null.
  void (*convolve)(const float* const* inputs, const float* const* taps, int width, const float* bias, bool silu,
                   int size, float* out);
  void (*delta_rule)(const DeltaRun& run, float* state);
  void (*selective_scan)(const DeltaRun& run, float skip, float* state);
  float (*max)(const float* in, int size);
  // out = exp((in - shift) * scale); returns the sum.
  float (*exp)(const float* in, int size, float shift, float scale, float* out);
  // For measuring the machine's limits. Each returns how many multiply-adds it did, or bytes it read.
  int64_t (*float_peak)(int rounds), (*integer_peak)(int rounds);
  int64_t (*stream)(const uint8_t* in, size_t bytes, int streams);
};

// The instruction sets that were built and that this processor runs, fastest first.
const std::vector<const Kernels*>& supported_kernels();
// False if it was built on a processor that lacks this one's best instruction set.
bool has_fastest_kernels();
const Kernels& find_kernels(const std::string& name);

}  // namespace stoker
