// Paged attention. A query's result is its spans' partial results folded in order, however the work is shared out:
//   whole tasks take a block of one sequence's tokens through every span, and fold as they go;
//   split tasks take one span, for all the decoding sequences that share its pages, and a second phase folds.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/ops.h"

namespace stoker::ops {
namespace {

// Queries that read a span while it is in the cache.
constexpr int kTaskQueries = 96;
constexpr int kRowsAhead = 4;  // Of keys and values, to prefetch while storing.
constexpr int kSplitUpToTokens = 8;
constexpr size_t kSplitBytes = 16 << 20;
constexpr int kMaxBiasWeights = 64;
constexpr float kHidden = -1e30f;  // Finite, so that a span in which a query sees nothing gives no NaN.

struct Layer {
  Buffer queries, keys, values, out;
  AttentionShape shape;
  Vector sinks;
  Slots pages;
  // A task takes one team of query heads. A KV head has several only if its heads are too many for one task.
  int kv_heads, teams, heads_each;
  size_t head_page_bytes;
  int ahead = 0;  // How many later keys a token that is not causal sees; 0 for all of its chunk's.
  // Its table is turned round, so that it runs with the keys, and has a span of zeros at each end.
  std::optional<RelativeBias> relative = {};
  std::optional<Blocks> blocks = {};
};

struct Token {
  const int32_t* table;
  int position;
  int first, last;  // The keys that it sees.
  size_t partials;  // If split: the index of its first span's.

  int first_span() const { return first / kSpanTokens; }
  int end_span() const { return (last - 1) / kSpanTokens + 1; }
  bool sees(int span) const { return span >= first_span() && span < end_span(); }
};

struct Block {
  int row, count;
};

struct SharedSpan {
  int span;
  bool full;
  std::vector<int> rows;
};

class Attention {
 public:
  Attention(const Layer& layer, const Step& step)
      : layer_(layer),
        step_(step),
        size_(layer.shape.head_size),
        heads_(layer.teams * layer.heads_each),
        partial_bytes_(Partial::bytes(size_)),
        stored_(step.scratch.take<Token>(step.batch.tokens.size())),
        tokens_(layer.queries.wanted ? step.scratch.take<Token>(step.batch.wanted.size()) : stored_) {}

  void run() {
    for (size_t chunk = 0; chunk < step_.batch.chunks.size(); chunk++) locate(chunk);
    if (layer_.queries.wanted)
      assign_wanted();
    else
      for (const Chunk& chunk : step_.batch.chunks) assign({chunk.row, chunk.count});
    partials_ = step_.scratch.take<uint8_t>(partial_count_ * heads_ * partial_bytes_);
    if (layer_.shape.stores) store();
    const int each_head = int(blocks_.size() + shared_.size());
    step_.pool.run(layer_.teams * each_head, [&](int task) {
      const size_t index = task % each_head;
      if (index < blocks_.size())
        attend_whole(blocks_[index], task / each_head);
      else
        attend_split(shared_[index - blocks_.size()], task / each_head);
    });
    if (split_rows_.empty()) return;
    step_.each_row(int(split_rows_.size()) * heads_, int(partial_count_ / split_rows_.size()) * size_,
                   [&](int i) { fold_split(split_rows_[i / heads_], i % heads_); });
  }

 private:
  void locate(size_t index) {
    const Batch& batch = step_.batch;
    const Chunk& chunk = batch.chunks[index];
    const int window = layer_.shape.window, end = chunk.position + chunk.count;
    const auto first_key = [&](int position) {
      return !window ? 0 : layer_.shape.chunked ? position - position % window : std::max(0, position - window + 1);
    };
    const int32_t* table = checked_table(batch, layer_.shape.group, index, first_key(chunk.position), layer_.pages);
    const bool causal = chunk.causal || layer_.shape.causal;
    for (int position = chunk.position; position < end; position++) {
      const int last = causal ? position + 1 : layer_.ahead ? std::min(end, position + 1 + layer_.ahead) : end;
      stored_[chunk.row + position - chunk.position] = {table, position, first_key(position), last, 0};
    }
  }

  // Wanted rows go together where they are neighbours in one sequence.
  void assign_wanted() {
    const std::span<const int32_t> wanted = step_.batch.wanted;
    for (int row = 0, first = 0; row < int(wanted.size()); row++) {
      tokens_[row] = stored_[wanted[row]];
      if (row + 1 < int(wanted.size()) && wanted[row + 1] == wanted[row] + 1 &&
          stored_[wanted[row + 1]].table == tokens_[row].table)
        continue;
      assign({first, row + 1 - first});
      first = row + 1;
    }
  }

  void assign(const Block& chunk) {
    const int end = chunk.row + chunk.count;
    const size_t spans = tokens_[end - 1].end_span() - tokens_[chunk.row].first_span();
    if (chunk.count <= kSplitUpToTokens && spans > 1 &&
        (partial_count_ + spans * chunk.count) * heads_ * partial_bytes_ <= kSplitBytes) {
      for (int row = chunk.row; row < end; row++) split(row);
      return;
    }
    const int balanced = step_.rows(layer_.queries) * layer_.teams / (4 * step_.pool.threads());
    const int most = std::max(1, kTaskQueries / layer_.heads_each);
    const int size = std::min(most, std::max(1, balanced / 6) * 6);
    for (int row = chunk.row; row < end; row += size) blocks_.push_back({row, std::min(size, end - row)});
  }

  void split(int row) {
    Token& token = tokens_[row];
    token.partials = partial_count_;
    partial_count_ += token.end_span() - token.first_span();
    split_rows_.push_back(row);
    if (size_t(token.end_span()) > shared_at_.size()) shared_at_.resize(token.end_span());
    for (int span = token.first_span(); span < token.end_span(); span++) {
      const bool full = token.first <= span * kSpanTokens && token.last >= (span + 1) * kSpanTokens;
      const auto joins = [&](int index) {
        const SharedSpan& other = shared_[index];
        const int32_t *own = token.table + span * kSpanPages,
                      *theirs = tokens_[other.rows[0]].table + span * kSpanPages;
        return int(other.rows.size() + 1) * layer_.heads_each <= kTaskQueries &&
               (own == theirs || (full && other.full && std::equal(own, own + kSpanPages, theirs)));
      };
      if (const auto found = std::ranges::find_if(shared_at_[span], joins); found != shared_at_[span].end()) {
        shared_[*found].rows.push_back(row);
      } else {
        shared_at_[span].push_back(int(shared_.size()));
        shared_.push_back({span, full, {row}});
      }
    }
  }

  uint8_t* page(int number, int kv_head) const { return layer_.pages.at(number) + kv_head * layer_.head_page_bytes; }

  void store() const {
    const int rows = step_.rows(layer_.keys);
    // A thread takes one head's tokens in order, since neighbouring tokens' keys share cache lines.
    step_.each_row(rows * layer_.kv_heads, 4 * size_, [&](int i) {
      const int row = i % rows, head = i / rows, position = stored_[row].position;
      if (row + kRowsAhead < rows)
        for (const Buffer* buffer : {&layer_.keys, &layer_.values})
          for (int at = 0; at < size_; at += kPanelRows)
            __builtin_prefetch(buffer->row(row + kRowsAhead) + head * size_ + at);
      step_.kernels.store_kv[int(layer_.shape.cache)](
          layer_.keys.row(row) + head * size_, layer_.values.row(row) + head * size_, size_, position % kPageTokens,
          page(stored_[row].table[position / kPageTokens], head));
    });
  }

  Span span_of(const Token& token, int span, int team) const {
    const int kv_head = team / (layer_.teams / layer_.kv_heads);
    Span out = {{}, size_, layer_.shape.scale};
    for (int i = 0; i <= kSpanPages && span * kSpanPages + i < step_.batch.table_width; i++)
      if (const int number = token.table[span * kSpanPages + i]; layer_.pages.has(number))
        out.pages[i] = page(number, kv_head);
    return out;
  }

  // It is the `place`th of its task.
  SpanQuery query(int row, int head, int span, int place, Partial* out) const {
    const int start = span * kSpanTokens;
    SpanQuery query = {layer_.queries.row(row) + head * size_, std::max(0, tokens_[row].first - start),
                       std::min(kSpanTokens, tokens_[row].last - start), out};
    if (!layer_.relative && !layer_.blocks) return query;
    thread_local Vector biases(kTaskQueries * kSpanTokens);
    if (layer_.relative)
      bias_by_distance(query, row, head, start, &biases[place * kSpanTokens]);
    else
      hide_other_blocks(query, row, start, &biases[place * kSpanTokens]);
    return query;
  }

  void bias_by_distance(SpanQuery& query, int row, int head, int start, float* biases) const {
    const RelativeBias& bias = *layer_.relative;
    const int count = bias.weights.width / heads_, length = int(bias.table.size()) / count;
    const int first = length - kSpanTokens - 1 - (tokens_[row].position - start);
    if (first <= 0) return;
    const float* rows[kMaxBiasWeights];
    for (int i = 0; i < count; i++) rows[i] = &bias.table[i * length + first];
    step_.kernels.weighted_sum(rows, bias.weights.row(row) + head * count, count, kSpanTokens, biases);
    query.biases = biases;
  }

  // It also narrows the query to the keys that it sees, or to one hidden key if there are none.
  void hide_other_blocks(SpanQuery& query, int row, int start, float* biases) const {
    const auto& [chosen, size] = *layer_.blocks;
    const int finished = tokens_[row].last / size;
    if (finished <= chosen.width) return;
    int first = kSpanTokens, last = 0;
    const auto show = [&](int from, int to) {
      if (from < 0 || from >= to || to > query.last) return;
      std::fill(biases + from, biases + to, 0.f);
      first = std::min(first, from), last = std::max(last, to);
    };
    std::fill_n(biases, kSpanTokens, kHidden);
    const float *begin = chosen.row(row), *end = begin + chosen.width, stop = float((start + kSpanTokens) / size);
    for (const float* block = std::lower_bound(begin, end, float(start / size)); block < end && *block < stop; block++)
      show(int(*block) * size - start, (int(*block) + 1) * size - start);
    show(finished * size - start, query.last);
    query.first = last ? first : 0, query.last = std::max(last, 1), query.biases = biases;
  }

  Partial* nth(uint8_t* partials, size_t index) const {
    return reinterpret_cast<Partial*>(partials + index * partial_bytes_);
  }

  Partial* split_partial(int row, int head, int span) const {
    const Token& token = tokens_[row];
    return nth(partials_, token.partials * heads_ + size_t(head) * (token.end_span() - token.first_span()) + span -
                              token.first_span());
  }

  void finish(const Partial& total, int row, int head) const {
    const float* sinks = layer_.relative        ? layer_.relative->sinks.row(row)
                         : layer_.sinks.empty() ? nullptr
                                                : layer_.sinks.data();
    const float sink = sinks ? std::exp(sinks[head] - total.max) : 0;
    const float scale = 1 / (total.sum + sink), *values = total.values();
    float* out = layer_.out.row(row) + head * size_;
    for (int i = 0; i < size_; i++) out[i] = values[i] * scale;
  }

  void attend_whole(const Block& block, int team) const {
    const int each = layer_.heads_each, count = block.count * each;
    alignas(64) uint8_t totals[kTaskQueries * Partial::bytes(kMaxHeadSize)], latest[sizeof totals];
    SpanQuery queries[kTaskQueries];
    for (int span = tokens_[block.row].first_span(); span < tokens_[block.row + block.count - 1].end_span(); span++) {
      int active = 0;
      for (int i = 0; i < count; i++)
        if (const int row = block.row + i / each; tokens_[row].sees(span))
          queries[active++] =
              query(row, team * each + i % each, span, i, nth(span == tokens_[row].first_span() ? totals : latest, i));
      step_.kernels.attend[int(layer_.shape.cache)](span_of(tokens_[block.row], span, team), queries, active);
      for (int i = 0; i < count; i++)
        if (const Token& token = tokens_[block.row + i / each]; token.sees(span) && span != token.first_span())
          step_.kernels.fold(*nth(totals, i), *nth(latest, i), size_);
    }
    for (int i = 0; i < count; i++) finish(*nth(totals, i), block.row + i / each, team * each + i % each);
  }

  void attend_split(const SharedSpan& shared, int team) const {
    SpanQuery queries[kTaskQueries];
    int count = 0;
    for (int row : shared.rows)
      for (int head = team * layer_.heads_each; head < (team + 1) * layer_.heads_each; head++, count++)
        queries[count] = query(row, head, shared.span, count, split_partial(row, head, shared.span));
    step_.kernels.attend[int(layer_.shape.cache)](span_of(tokens_[shared.rows[0]], shared.span, team), queries, count);
  }

  void fold_split(int row, int head) const {
    Partial& total = *split_partial(row, head, tokens_[row].first_span());
    for (int span = tokens_[row].first_span() + 1; span < tokens_[row].end_span(); span++)
      step_.kernels.fold(total, *split_partial(row, head, span), size_);
    finish(total, row, head);
  }

  const Layer& layer_;
  const Step& step_;
  const int size_, heads_;
  const size_t partial_bytes_;
  Token* const stored_;  // For each row of keys.
  Token* const tokens_;  // For each row of queries.
  std::vector<Block> blocks_;
  std::vector<SharedSpan> shared_;
  std::vector<std::vector<int>> shared_at_;  // For each span, its entries in shared_.
  std::vector<int> split_rows_;
  size_t partial_count_ = 0;
  uint8_t* partials_ = nullptr;
};

// Without its pages.
Layer checked_layer(Buffer queries, Buffer keys, Buffer values, AttentionShape shape, Vector sinks, Buffer out) {
  require(shape.head_size > 0 && shape.head_size <= kMaxHeadSize, "attention heads can be at most 576 wide");
  require(same_shape(queries, out) && same_shape(keys, values) && !keys.wanted && keys.width % shape.head_size == 0 &&
              queries.width % keys.width == 0 && shape.window >= 0 && shape.group >= 0,
          "attention does not fit its inputs");
  const int kv_heads = keys.width / shape.head_size, heads = queries.width / shape.head_size;
  int teams = kv_heads;
  while (heads % teams || heads / teams > kTaskQueries) teams += kv_heads;
  const size_t head_bytes = head_page_bytes(shape.head_size, shape.cache);
  require(sinks.empty() || sinks.size() == size_t(heads), "each head needs one sink");
  return {queries, keys, values, out, shape, sinks, {}, kv_heads, teams, heads / teams, head_bytes};
}

RelativeBias along_keys(RelativeBias bias, const Layer& layer) {
  const int heads = layer.teams * layer.heads_each, count = bias.weights.width / heads;
  require(same_rows(bias.weights, layer.out) && same_rows(bias.sinks, layer.out) && bias.sinks.width == heads &&
              bias.weights.width % heads == 0 && count <= kMaxBiasWeights && bias.table.size() % count == 0 &&
              layer.shape.causal,
          "a bias by distance does not fit its attention");
  const size_t extent = bias.table.size() / count, length = extent + 2 * kSpanTokens;
  Vector turned(count * length);
  for (int i = 0; i < count; i++)
    std::reverse_copy(bias.table.data() + i * extent, bias.table.data() + (i + 1) * extent,
                      &turned[i * length + kSpanTokens]);
  bias.table = turned;
  return bias;
}

// Gives each chunk pages of its own in scratch memory, and lets its tokens look both ways.
void attend_within_chunks(Layer layer, const Step& step) {
  const auto pages_of = [](const Chunk& chunk) { return (chunk.count + kPageTokens - 1) / kPageTokens; };
  std::vector<Chunk> chunks;
  int width = 0, pages = 0;
  for (const Chunk& chunk : step.batch.chunks) {
    chunks.push_back({.row = chunk.row, .count = chunk.count, .position = 0, .state = -1, .adapter = -1, .causal = 0});
    width = std::max(width, pages_of(chunk));
  }
  std::vector<int32_t> tables(chunks.size() * width, -1);
  for (size_t i = 0; i < chunks.size(); pages += pages_of(chunks[i++]))
    std::iota(tables.data() + i * width, tables.data() + i * width + pages_of(chunks[i]), pages);
  const size_t page_bytes = layer.kv_heads * layer.head_page_bytes;
  layer.pages = {step.scratch.take<uint8_t>(pages * page_bytes), size_t(pages), page_bytes, 0};
  Batch batch = step.batch;
  batch.chunks = chunks, batch.tables = tables.data(), batch.table_groups = 1, batch.table_width = width;
  const Step own = {batch, step.pool, step.kernels, step.scratch};
  Attention(layer, own).run();
}

}  // namespace

Op attention(Buffer queries, Buffer keys, Buffer values, AttentionShape shape, Vector sinks,
             std::optional<RelativeBias> relative, std::optional<Blocks> blocks, Slots pages, Buffer out) {
  Layer layer = checked_layer(queries, keys, values, shape, sinks, out);
  if (relative) layer.relative = along_keys(*relative, layer);
  require(!blocks || (same_rows(blocks->chosen, out) && blocks->size > 0 && kSpanTokens % blocks->size == 0 &&
                      shape.causal && !shape.window && !relative),
          "chosen blocks do not fit their attention");
  layer.blocks = blocks;
  require(pages.fit(layer.kv_heads * layer.head_page_bytes), "a layer does not fit in a page");
  layer.pages = pages;
  return [layer](const Step& step) { Attention(layer, step).run(); };
}

Op encoder_attention(Buffer queries, Buffer keys, Buffer values, int head_size, float scale, int radius, Buffer out) {
  require(radius >= 0 && radius <= 1 << 30, "attention's radius is out of range");
  const AttentionShape shape = {head_size, scale, 0, radius ? radius + 1 : 0, false, CacheType::kF32};
  Layer layer = checked_layer(queries, keys, values, shape, {}, out);
  layer.ahead = radius;
  return [layer](const Step& step) { attend_within_chunks(layer, step); };
}

}  // namespace stoker::ops
