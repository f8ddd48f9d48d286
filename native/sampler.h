// Choosing a token from one row of logits, and its log-probabilities.
#pragma once

#include <span>

#include "kernels.h"

namespace stoker {

// Applied in this order, as transformers does. Tokens that tie at a cut are all kept.
struct Sampling {
  double temperature;  // 0 is greedy.
  double top_k;        // 0 for no limit.
  double top_p, min_p;
  double uniform;  // In [0, 1).
};

// The token, or -1 if the row has a NaN or nothing finite to choose. With `rewrite`, the row becomes the logits that
// were sampled from.
int sample(const Kernels& kernels, std::span<float> logits, const Sampling& sampling, bool rewrite);

// The log-probability of `token`. Also fills in the likeliest tokens, best first, with -1 after the last possible one.
float score(const Kernels& kernels, std::span<const float> logits, int token, std::span<int32_t> top_tokens,
            float* top_logprobs);

// Rules out each token whose bit is clear, or lies past the end of `allowed`.
void mask(std::span<float> logits, std::span<const int32_t> allowed);

}  // namespace stoker
