// Attention over one span of the cache. Keys and values are panels, so both products are the float tile.
// A key that a query does not see gets a weight of exactly zero, so its neighbours in a tile change nothing.
#pragma once

#include "kernels/float_tile.h"

namespace stoker {
namespace {

// Where an int8 page's scales begin.
INLINE size_t scales_at(int head_size) { return size_t(kPageTokens) * (head_size + padded(head_size)); }

// Stores the scale that brings these floats into int8, and returns its inverse.
INLINE float fit_to_int8(const float* in, int size, uint8_t* scale) {
  Floats largest = splat(0), sum = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    const Floats lanes = load_up_to(in + i, size - i);
    largest = max(largest, abs(lanes)), sum = sum + lanes;
  }
  write(scale, int8_scale(max_lanes(largest), sum_lanes(sum)));
  return int8_inverse(max_lanes(largest));
}

template <Element E>
void store_kv(const float* key, const float* value, int head_size, int slot, uint8_t* page) {
  constexpr int kSize = kColumnBytes<E> / kLanes;
  const auto convert = [](Floats lanes, float inverse, uint8_t* out) INLINED {
    if constexpr (E == Element::kF32)
      store(lanes, out);
    else if constexpr (E == Element::kF16)
      store_f16(min(splat(65504), max(splat(-65504), lanes)), out);
    else
      store_i8(round_times(lanes, inverse), reinterpret_cast<int8_t*>(out));
  };
  const auto fit = [&](const float* in, int size, int group) INLINED {
    if constexpr (E != Element::kInteger) return 1.f;
    return fit_to_int8(in, size, page + scales_at(head_size) + sizeof(float) * (group * kPageTokens + slot));
  };
  uint8_t* keys = page + slot / kLanes * head_size * kColumnBytes<E> + slot % kLanes * kSize;
  uint8_t* values = page + kPageTokens * head_size * kSize + slot * kColumnBytes<E>;
  float key_inverse = 1, value_inverse = fit(value, head_size, 0);
  for (int first = 0; first < head_size; first += kLanes, values += kPageTokens * kColumnBytes<E>) {
    if (first % kKeyGroup == 0)
      key_inverse = fit(key + first, lesser(kKeyGroup, head_size - first), 1 + first / kKeyGroup);
    uint8_t lanes[kColumnBytes<E>];
    convert(load_up_to(key + first, head_size - first), key_inverse, lanes);
    for (int i = 0; i < lesser(kLanes, head_size - first); i++)
      std::memcpy(keys + (first + i) * kColumnBytes<E>, lanes + i * kSize, kSize);
    convert(load_up_to(value + first, head_size - first), value_inverse, values);
  }
}

// The scores of 16 keys, from `key` on in their page.
template <Element E, int Rows>
INLINE void score_keys(const uint8_t* page, int key, int head_size, const float* const* rows, ptrdiff_t ahead,
                       Floats (&sums)[Rows]) {
  const uint8_t* panel = page + key / kLanes * head_size * kColumnBytes<E>;
  if constexpr (E != Element::kInteger) return accumulate<E>(sums, panel, head_size, rows, 0, ahead);
  const uint8_t* scales = page + scales_at(head_size) + sizeof(float) * key;
  __builtin_prefetch(scales);
  for (int first = 0; first < head_size; first += kKeyGroup, panel += kKeyGroup * kColumnBytes<E>) {
    scales += sizeof(float) * kPageTokens;
    __builtin_prefetch(scales + ahead);
    Floats group[Rows] = {};
    accumulate<E>(group, panel, lesser(kKeyGroup, head_size - first), rows, first, ahead);
    UNROLL for (int r = 0; r < Rows; r++) sums[r] = fma(group[r], load(scales), sums[r]);
  }
}

// Turns scores [first, last), whole vectors, into weights.
__attribute__((noinline)) void weigh(const SpanQuery& query, float scale, int first, int last,
                                     float* __restrict scores) {
  Floats largest = splat(-kInfinity), sum = splat(0);
  for (int key = first; key < last; key += kLanes) {
    Floats lanes = load(scores + key) * scale;
    if (query.biases) lanes = lanes + load(query.biases + key);
    if (key < query.first || key + kLanes > query.last)
      lanes = keep_lanes(lanes, query.first - key, query.last - key, -kInfinity);
    store(lanes, scores + key);
    largest = max(largest, lanes);
  }
  const float shift = query.out->max = max_lanes(largest);
  for (int key = first; key < last; key += kLanes) {
    const Floats weights = exp<false>(load(scores + key) - shift);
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
    score_keys<E>(keys, key % kPageTokens, head_size, rows, next - keys, sums);
    UNROLL for (int r = 0; r < Rows; r++) store(sums[r], scores[r] + key);
  }
  UNROLL for (int r = 0; r < Rows; r++) {
    weigh(queries[r], span.scale, first / kLanes * kLanes, last, scores[r]);
    if constexpr (E == Element::kInteger)
      for (int key = first / kLanes * kLanes; key < last; key += kLanes) {
        const uint8_t* scales =
            span.pages[key / kPageTokens] + scales_at(head_size) + sizeof(float) * (key % kPageTokens);
        store(load(scores[r] + key) * load(scales), scores[r] + key);
      }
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
