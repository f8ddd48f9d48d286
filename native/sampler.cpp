#include "sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <functional>
#include <numeric>

namespace stoker {
namespace {

// Logits are looked at a run at a time, and most runs are passed over for their maximum.
constexpr size_t kRun = 256;

struct Candidate {
  float value;
  int token;
};

class Row {
 public:
  Row(const Kernels& kernels, std::span<const float> logits) : kernels_(kernels), logits_(logits) {
    for (size_t i = 0; i * kRun < logits.size(); i++) maxima_.push_back(kernels.max(run(i).data(), int(run(i).size())));
    largest_ = kernels.max(maxima_.data(), int(maxima_.size()));
  }

  float largest() const { return largest_; }

  // In token order.
  std::vector<Candidate> at_least(float floor) const {
    floor = std::max(floor, -FLT_MAX);
    std::vector<Candidate> found;
    for (size_t i = 0; i < maxima_.size(); i++)
      if (maxima_[i] >= floor)
        for (const float& logit : run(i))
          if (logit >= floor) found.push_back({logit, int(&logit - logits_.data())});
    return found;
  }

  // The `count` best at or over `floor` and whatever ties with the last, in token order.
  std::vector<Candidate> best(size_t count, float floor) const {
    if (count <= maxima_.size()) floor = std::max(floor, nth_largest(maxima_, count));
    std::vector<Candidate> found = at_least(floor);
    if (found.size() <= count) return found;
    std::vector<float> values(found.size());
    std::ranges::transform(found, values.begin(), &Candidate::value);
    std::erase_if(found, [least = nth_largest(std::move(values), count)](auto& each) { return each.value < least; });
    return found;
  }

  // Running totals of exp((logit - largest) * scale), one for each run.
  std::vector<double> totals(float scale) const {
    std::vector<double> out(maxima_.size());
    float weights[kRun];
    double total = 0;
    for (size_t i = 0; i < out.size(); i++) out[i] = total += weigh(i, scale, weights);
    return out;
  }

  int draw(float scale, double uniform) const {
    const std::vector<double> running = totals(scale);
    const double target = std::min(uniform * running.back(), std::nextafter(running.back(), 0));
    const size_t i = std::ranges::upper_bound(running, target) - running.begin();
    float weights[kRun];
    weigh(i, scale, weights);
    return int(i * kRun + pick({weights, run(i).size()}, target - (i ? running[i - 1] : 0)));
  }

  // Where the running total passes `target`; never a weight of zero.
  static size_t pick(std::span<const float> weights, double target) {
    size_t chosen = 0;
    for (size_t i = 0; i < weights.size() && target >= 0; i++)
      if (weights[i] > 0) chosen = i, target -= weights[i];
    return chosen;
  }

 private:
  static float nth_largest(std::vector<float> values, size_t count) {
    std::ranges::nth_element(values, values.begin() + (count - 1), std::greater());
    return values[count - 1];
  }

  std::span<const float> run(size_t i) const {
    return logits_.subspan(i * kRun, std::min(kRun, logits_.size() - i * kRun));
  }
  float weigh(size_t i, float scale, float* out) const {
    return kernels_.exp(run(i).data(), int(run(i).size()), largest_, scale, out);
  }

  const Kernels& kernels_;
  std::span<const float> logits_;
  std::vector<float> maxima_;
  float largest_;
};

// The least weight among the heaviest that reach `mass`. A histogram of leading bits leaves only one bin to sort.
float nucleus_floor(const std::vector<float>& weights, double mass) {
  const auto bin_of = [](float weight) { return std::min(1023u, std::bit_cast<uint32_t>(weight) >> 20); };
  std::array<double, 1024> bins = {};
  for (float weight : weights) bins[bin_of(weight)] += weight;
  uint32_t bin = bin_of(1);
  for (; bin > 0 && bins[bin] < mass; bin--) mass -= bins[bin];
  std::vector<float> boundary;
  std::ranges::copy_if(weights, std::back_inserter(boundary), [&](float weight) { return bin_of(weight) == bin; });
  std::ranges::sort(boundary, std::greater());
  for (float weight : boundary)
    if ((mass -= weight) <= 0) return weight;
  return boundary.empty() ? 0 : boundary.back();
}

}  // namespace

void mask(std::span<float> logits, std::span<const int32_t> allowed) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    const uint32_t word = first / 32 < allowed.size() ? allowed[first / 32] : 0;
    const std::span<float> run = logits.subspan(first, std::min<size_t>(32, logits.size() - first));
    if (word == 0)
      std::ranges::fill(run, -INFINITY);
    else
      for (uint32_t banned = ~word; size_t(std::countr_zero(banned)) < run.size(); banned &= banned - 1)
        run[std::countr_zero(banned)] = -INFINITY;
  }
}

int sample(const Kernels& kernels, std::span<float> logits, const Sampling& sampling, bool rewrite) {
  const Row row(kernels, logits);
  const float largest = row.largest();
  if (!std::isfinite(largest)) return -1;
  if (!(sampling.temperature > 0)) return row.at_least(largest)[0].token;

  const float scale = float(std::clamp(1 / sampling.temperature, 1e-30, 1e30));
  const bool by_count = sampling.top_k >= 1 && sampling.top_k < double(logits.size()), by_mass = sampling.top_p < 1;
  if (!by_count && !by_mass && !(sampling.min_p > 0)) {
    const int token = row.draw(scale, sampling.uniform);
    if (rewrite)
      for (float& logit : logits) logit = (logit - largest) * scale;
    return token;
  }

  std::vector<Candidate> candidates;
  double total = 0;
  if (by_count) {
    candidates = row.best(size_t(sampling.top_k), -FLT_MAX);
  } else {
    if (by_mass) total = row.totals(scale).back();
    // Tokens under the second bound cannot weigh 1 - top_p between them. The exact cuts follow.
    const double least = std::min(1., std::max(sampling.min_p, (1 - sampling.top_p) * total / double(logits.size())));
    candidates = row.at_least(largest + float(std::log(least / 2)) / scale);
  }
  std::vector<float> weights(candidates.size());
  std::ranges::transform(candidates, weights.begin(), &Candidate::value);
  const float sum = kernels.exp(weights.data(), int(weights.size()), largest, scale, weights.data());
  float floor = float(std::min(1., sampling.min_p));
  if (by_mass) floor = std::max(floor, nucleus_floor(weights, sampling.top_p * (by_count ? sum : total)));
  for (float& weight : weights)
    if (weight < floor) weight = 0;

  if (rewrite) {
    std::ranges::fill(logits, -INFINITY);
    for (size_t i = 0; i < weights.size(); i++)
      if (weights[i] > 0) logits[candidates[i].token] = (candidates[i].value - largest) * scale;
  }
  return candidates[Row::pick(weights, sampling.uniform * std::accumulate(weights.begin(), weights.end(), 0.))].token;
}

float score(const Kernels& kernels, std::span<const float> logits, int token, std::span<int32_t> top_tokens,
            float* top_logprobs) {
  const Row row(kernels, logits);
  std::ranges::fill(top_tokens, -1);
  if (!std::isfinite(row.largest())) return NAN;
  const float log_total = float(std::log(row.totals(1).back()));
  if (!top_tokens.empty()) {
    std::vector<Candidate> best = row.best(top_tokens.size(), -FLT_MAX);
    std::ranges::stable_sort(best, std::greater(), &Candidate::value);
    for (size_t i = 0; i < std::min(best.size(), top_tokens.size()); i++)
      top_tokens[i] = best[i].token, top_logprobs[i] = best[i].value - row.largest() - log_total;
  }
  return logits[token] - row.largest() - log_total;
}

}  // namespace stoker
