// Attention over one span of the cache. Keys and values are float panels, so both products are the float tile.
// A key that a query does not see gets a weight of exactly zero, so its neighbours in a tile change nothing.
#pragma once

#include "kernels/float_tile.h"

namespace stoker {
namespace {

template <Element E>
void store_kv(const float* key, const float* value, int head_size, int slot, uint8_t* page) {
  constexpr int kSize = kColumnBytes<E> / kLanes;
  const auto convert = [](Floats lanes, uint8_t* out) INLINED {
    if constexpr (E == Element::kF32)
      store(lanes, out);
    else
      store_f16(min(splat(65504), max(splat(-65504), lanes)), out);
  };
  uint8_t* keys = page + slot / kLanes * head_size * kColumnBytes<E> + slot % kLanes * kSize;
  uint8_t* values = page + kPageTokens * head_size * kSize + slot * kColumnBytes<E>;
  for (int first = 0; first < head_size; first += kLanes, values += kPageTokens * kColumnBytes<E>) {
    uint8_t lanes[kColumnBytes<E>];
    convert(load_up_to(key + first, head_size - first), lanes);
    for (int i = 0; i < lesser(kLanes, head_size - first); i++)
      std::memcpy(keys + (first + i) * kColumnBytes<E>, lanes + i * kSize, kSize);
    convert(load_up_to(value + first, head_size - first), values);
  }
}

// Turns scores [first, last), whole vectors, into weights.
INLINE void weigh(const SpanQuery& query, float scale, int first, int last, float* scores) {
  Floats largest = splat(-kInfinity), sum = splat(0);
  for (int key = first; key < last; key += kLanes) {
    Floats lanes = load(scores + key) * scale;
    if (key < query.first || key + kLanes > query.last)
      lanes = keep_lanes(lanes, query.first - key, query.last - key, -kInfinity);
    store(lanes, scores + key);
    largest = max(largest, lanes);
  }
  const float shift = query.out->max = max_lanes(largest);
  for (int key = first; key < last; key += kLanes) {
    const Floats weights = exp(load(scores + key) - shift);
    store(weights, scores + key);
    sum = sum + weights;
  }
  query.out->sum = sum_lanes(sum);
}

template <Element E, int Rows>
__attribute__((noinline)) void attention_tile(const Span& span, const SpanQuery* queries) {
  const int head_size = span.head_size, key_bytes = kPageTokens / kLanes * head_size * kColumnBytes<E>;
  alignas(64) float scores[Rows][kSpanTokens];
  const float* rows[Rows];
  int first = kSpanTokens, last = 0;
  UNROLL for (int r = 0; r < Rows; r++) {
    rows[r] = queries[r].query;
    first = lesser(first, queries[r].first), last = greater(last, queries[r].last);
  }
  const int first_page = first / kPageTokens, last_page = (last - 1) / kPageTokens;

  // Pages lie anywhere, so each prefetches the one that is read after it.
  for (int key = first / kLanes * kLanes; key < last; key += kLanes) {
    const int page = key / kPageTokens;
    const uint8_t *keys = span.pages[page],
                  *next = page < last_page ? span.pages[page + 1] : span.pages[first_page] + key_bytes;
    Floats sums[Rows] = {};
    accumulate<E>(sums, keys + key % kPageTokens / kLanes * head_size * kColumnBytes<E>, head_size, rows, 0,
                  next - keys);
    UNROLL for (int r = 0; r < Rows; r++) store(sums[r], scores[r] + key);
  }
  UNROLL for (int r = 0; r < Rows; r++) {
    weigh(queries[r], span.scale, first / kLanes * kLanes, last, scores[r]);
    rows[r] = scores[r];
    for (int i = 0; i < head_size; i += kLanes) store(splat(0), queries[r].out->values() + i);
  }

  for (int page = first_page; page <= last_page; page++) {
    const int key = greater(first, page * kPageTokens), count = lesser(last, (page + 1) * kPageTokens) - key;
    const uint8_t* values = span.pages[page] + key_bytes;
    const uint8_t* next = page < last_page ? span.pages[page + 1] + key_bytes : span.pages[kSpanPages];
    const uint8_t* panel = values + key % kPageTokens * kColumnBytes<E>;
    for (int i = 0; i < head_size; i += kLanes, panel += kPageTokens * kColumnBytes<E>) {
      Floats sums[Rows];
      UNROLL for (int r = 0; r < Rows; r++) sums[r] = load(queries[r].out->values() + i);
      accumulate<E>(sums, panel, count, rows, key, next ? next - values : 0);
      UNROLL for (int r = 0; r < Rows; r++) store(sums[r], queries[r].out->values() + i);
    }
  }
}

// Every query must see at least one key.
template <Element E>
void attend(const Span& span, const SpanQuery* queries, int count) {
  in_tiles<kFloatTile>(count, [&](auto size, int first) INLINED { attention_tile<E, size>(span, queries + first); });
}

void fold(Partial& total, const Partial& next, int head_size) {
  const bool rises = next.max > total.max;
  const float decay = exp(splat(rises ? total.max - next.max : next.max - total.max)).parts[0][0];
  const float old_share = rises ? decay : 1.f, new_share = rises ? 1.f : decay;
  if (rises) total.max = next.max;
  total.sum = total.sum * old_share + next.sum * new_share;
  for (int i = 0; i < head_size; i += kLanes)
    store(fma(load(next.values() + i), splat(new_share), load(total.values() + i) * old_share), total.values() + i);
}

}  // namespace
}  // namespace stoker
