#include "sampler.h"

#include <atomic>

#include "bindings/bindings.h"
#include "step.h"

namespace stoker {
namespace {

// Tasks must not throw, and these allocate.
template <class Task>
void each_row(ThreadPool& pool, size_t rows, const Task& task) {
  nb::gil_scoped_release released;
  const auto reserved = pool.reserve();
  std::atomic<bool> exhausted = false;
  pool.run(int(rows), [&](int row) {
    try {
      task(size_t(row));
    } catch (const std::bad_alloc&) {
      exhausted = true;
    }
  });
  if (exhausted) throw std::bad_alloc();
}

std::vector<int> sample_rows(ThreadPool& pool, const std::string& isa, Array<float, 2> logits,
                             Array<const double, 2> settings, bool rewrite) {
  const size_t rows = logits.shape(0), size = logits.shape(1);
  require(size > 0 && settings.shape(0) == rows && settings.shape(1) * sizeof(double) == sizeof(Sampling),
          "each row needs its settings");
  const Kernels& kernels = find_kernels(isa);
  std::vector<int> tokens(rows);
  each_row(pool, rows, [&](size_t row) {
    tokens[row] = sample(kernels, {logits.data() + row * size, size},
                         reinterpret_cast<const Sampling*>(settings.data())[row], rewrite);
  });
  return tokens;
}

std::vector<float> score_rows(ThreadPool& pool, const std::string& isa, Array<const float, 2> logits,
                              const std::vector<int>& tokens, Array<int32_t, 2> top_tokens,
                              Array<float, 2> top_logprobs) {
  const size_t rows = logits.shape(0), size = logits.shape(1), top = top_tokens.shape(1);
  require(tokens.size() == rows && top_tokens.shape(0) == rows && top_logprobs.shape(0) == rows &&
              top_logprobs.shape(1) == top,
          "each row needs a token and room for its alternatives");
  for (int token : tokens) require(token >= 0 && size_t(token) < size, "a token is outside the vocabulary");
  const Kernels& kernels = find_kernels(isa);
  std::vector<float> logprobs(rows);
  each_row(pool, rows, [&](size_t row) {
    logprobs[row] = score(kernels, {logits.data() + row * size, size}, tokens[row],
                          {top_tokens.data() + row * top, top}, top_logprobs.data() + row * top);
  });
  return logprobs;
}

void apply_mask(Array<float, 1> logits, Array<const int32_t, 1> allowed) {
  mask({logits.data(), logits.size()}, {allowed.data(), allowed.size()});
}

}  // namespace

void bind_sampler(nb::module_& module) {
  module.def("apply_mask", apply_mask, "logits"_a.noconvert(), "allowed"_a);
  module.def("sample", sample_rows, "pool"_a, "isa"_a, "logits"_a.noconvert(), "settings"_a, "rewrite"_a);
  module.def("score", score_rows, "pool"_a, "isa"_a, "logits"_a, "tokens"_a, "top_tokens"_a.noconvert(),
             "top_logprobs"_a.noconvert());
}

}  // namespace stoker
