// Routed experts: tokens are grouped by expert once, then two parallel phases cover every expert.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/ops.h"

namespace stoker::ops {
namespace {

// The best logits, best first; the lower index wins a tie. Always valid experts, whatever NaNs there are.
void choose(const float* logits, int experts, int count, float* chosen, float* best) {
  for (int expert = 0; expert < experts; expert++) {
    if (expert >= count && !(logits[expert] > best[count - 1])) continue;
    int place = std::min(expert, count - 1);
    for (; place > 0 && logits[expert] > best[place - 1]; place--)
      best[place] = best[place - 1], chosen[place] = chosen[place - 1];
    best[place] = logits[expert], chosen[place] = float(expert);
  }
}

void route_plainly(const Kernels& kernels, Routing routing, const float* logits, int experts, int count, float* chosen,
                   float* weights) {
  choose(logits, experts, count, chosen, weights);
  if (routing == Routing::kSigmoid) {
    for (int i = 0; i < count; i++) weights[i] = 1 / (1 + std::exp(-weights[i]));
    return;
  }
  const float best = weights[0];
  float sum = kernels.exp(weights, count, best, 1, weights);
  if (routing == Routing::kSoftmaxOfAll) {
    sum = 0;
    for (int i = 0; i < experts; i++) sum += std::exp(logits[i] - best);
  }
  for (int i = 0; i < count; i++) weights[i] /= sum;
}

// A group's score is the sum of its two best. `scratch` has three floats for each group.
void drop_worst_groups(const Router& router, float* scores, float* scratch) {
  const int size = int(router.biases.size()) / router.groups;
  float *sums = scratch, *ranked = sums + router.groups;
  for (int group = 0; group < router.groups; group++) {
    float two[2], best[2];
    choose(scores + group * size, size, 2, two, best);
    sums[group] = best[0] + best[1];
  }
  choose(sums, router.groups, router.groups, ranked, ranked + router.groups);
  for (int rank = router.kept_groups; rank < router.groups; rank++)
    std::fill_n(scores + int(ranked[rank]) * size, size, -INFINITY);
}

void route_balanced(const Kernels& kernels, const Router& router, const float* logits, int count, float* scratch,
                    float* chosen, float* weights) {
  const int experts = int(router.biases.size());
  float *scores = scratch, *biased = scores + experts, sum = 0;
  kernels.activate({Activation::kSigmoid, 0, 0}, logits, experts, scores);
  for (int i = 0; i < experts; i++) biased[i] = scores[i] + router.biases[i];
  if (router.kept_groups < router.groups) drop_worst_groups(router, biased, biased + experts);
  choose(biased, experts, count, chosen, weights);
  for (int i = 0; i < count; i++) sum += weights[i] = scores[int(chosen[i])];
  for (int i = 0; i < count && router.epsilon; i++) weights[i] /= sum + *router.epsilon;
}

void require_part(const ExpertStore& store, const ExpertPart& part, int rows, int columns) {
  require(part.matrix->rows == rows && part.matrix->columns == columns, "an expert does not fit its input");
  require(Slots{nullptr, 0, store.blobs.bytes, part.offset}.fit(part.matrix->bytes()),
          "an expert does not fit its blob");
}

}  // namespace

Op route(Buffer logits, Router router, Buffer out) {
  const int count = out.width / 2, experts = logits.width;
  require(same_rows(logits, out) && out.width % 2 == 0 && count <= experts, "more experts are chosen than exist");
  for (const Vector* terms : {&router.biases, &router.scales})
    require(terms->empty() || terms->size() == size_t(experts), "each expert needs one bias or scale");
  require(router.kept_groups >= 1 && router.kept_groups <= router.groups && experts % router.groups == 0 &&
              (router.groups == 1 || experts >= 2 * router.groups),
          "the experts do not form those groups");
  return [=](const Step& step) {
    const size_t spare = router.biases.empty() ? 0 : 2 * experts + 3 * router.groups;
    float* scratch = step.scratch.take<float>(step.rows(out) * spare);
    step.each_row(step.rows(out), 8 * experts, [&](int row) {
      float *chosen = out.row(row), *weights = chosen + count;
      if (spare)
        route_balanced(step.kernels, router, logits.row(row), count, scratch + row * spare, chosen, weights);
      else
        route_plainly(step.kernels, router.routing, logits.row(row), experts, count, chosen, weights);
      for (int i = 0; i < count && !router.scales.empty(); i++) weights[i] *= router.scales[int(chosen[i])];
    });
  };
}

Op experts(Buffer in, Buffer routes, ExpertStore store, Gating gating, bool weigh_inputs, Buffer out,
           std::optional<Slots> tallies) {
  const int inner = store.gate.matrix->rows, chosen = routes.width / 2, expert_count = int(store.slots.size());
  require(same_shape(in, out) && same_rows(in, routes), "experts do not fit their input");
  require_part(store, store.gate, inner, in.width), require_part(store, store.up, inner, in.width);
  require_part(store, store.down, in.width, inner);
  require(!tallies || (tallies->has(expert_count - 1) && tallies->fit(sizeof(double) * (2 + in.width + inner))),
          "the tallies do not fit the experts");

  return [=](const Step& step) {
    const int tokens = step.rows(in), uses = tokens * chosen;
    const auto expert_of = [&](int use) { return routes.row(use / chosen)[use % chosen]; };
    const auto weight_of = [&](int use) { return routes.row(use / chosen)[chosen + use % chosen]; };

    std::vector<int> starts(expert_count + 1);
    for (int use = 0; use < uses; use++) {
      require(expert_of(use) >= 0 && expert_of(use) < float(expert_count), "no such expert");
      starts[int(expert_of(use)) + 1]++;
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());

    const Inputs rows =
        prepare_inputs(step, in.data, tokens, in.width, is_integer(*store.gate.matrix) || is_integer(*store.up.matrix));
    const Inputs grouped = {step.scratch.take<const void*>(uses), step.scratch.take<const void*>(uses)};
    int* places = step.scratch.take<int>(uses);
    float* scales = step.scratch.take<float>(uses);
    std::vector<int> next = starts;
    for (int use = 0; use < uses; use++) {
      const int place = places[use] = next[int(expert_of(use))]++;
      grouped.floats[place] = rows.floats[use / chosen];
      if (rows.quantized) grouped.quantized[place] = rows.quantized[use / chosen];
      scales[place] = weight_of(use);
    }

    Product* products = step.scratch.take<Product>(expert_count);
    const auto each_expert = [&](auto make_product) {
      size_t count = 0;
      for (int expert = 0; expert < expert_count; expert++) {
        if (starts[expert] == starts[expert + 1]) continue;
        require(store.blobs.has(store.slots[expert]), "a routed expert is not in memory");
        const auto part = [&](const ExpertPart& part) {
          return Weights{part.matrix, store.blobs.at(store.slots[expert]) + part.offset};
        };
        products[count++] = make_product(part, size_t(starts[expert]), starts[expert + 1] - starts[expert]);
      }
      multiply(step, {products, count});
    };

    float* hidden = step.scratch.take<float>(size_t(uses) * inner);
    each_expert([&](auto part, size_t first, int count) {
      return Product{part(store.gate),
                     part(store.up),
                     gating,
                     grouped.from(int(first)),
                     count,
                     hidden + first * inner,
                     weigh_inputs ? scales + first : nullptr};
    });
    for (int use = 0; tallies && use < uses; use++) {
      double* tally = reinterpret_cast<double*>(tallies->at(int(expert_of(use))));
      add_squares(hidden + size_t(places[use]) * inner, inner, add_squares(in.row(use / chosen), in.width, tally));
    }
    const Inputs activated = prepare_inputs(step, hidden, uses, inner, is_integer(*store.down.matrix));
    float* results = step.scratch.take<float>(size_t(uses) * out.width);
    each_expert([&](auto part, size_t first, int count) {
      return Product{.weights = part(store.down),
                     .inputs = activated.from(int(first)),
                     .tokens = count,
                     .out = results + first * out.width};
    });

    step.each_row(tokens, chosen * out.width, [&](int token) {
      float* __restrict sum = out.row(token);
      std::fill_n(sum, out.width, 0.f);
      for (int use = token * chosen; use < (token + 1) * chosen; use++) {
        const float weight = weigh_inputs ? 1 : weight_of(use), *result = results + size_t(places[use]) * out.width;
        for (int i = 0; i < out.width; i++) sum[i] += weight * result[i];
      }
    });
  };
}

}  // namespace stoker::ops
