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

struct Layer {
  Buffer queries, keys, values, out;
  AttentionShape shape;
  Vector sinks;
  Slots pages;
  int kv_heads, heads_each;
  size_t head_page_bytes;
  int ahead = 0;  // How many later keys a token that is not causal sees; 0 for all of its chunk's.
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
        heads_(layer.kv_heads * layer.heads_each),
        partial_bytes_(Partial::bytes(size_)),
        tokens_(step.scratch.take<Token>(step.batch.tokens.size())) {}

  void run() {
    for (size_t chunk = 0; chunk < step_.batch.chunks.size(); chunk++) locate(chunk), assign(step_.batch.chunks[chunk]);
    partials_ = step_.scratch.take<uint8_t>(partial_count_ * heads_ * partial_bytes_);
    store();
    const int each_head = int(blocks_.size() + shared_.size());
    step_.pool.run(layer_.kv_heads * each_head, [&](int task) {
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
    require(layer_.shape.group < batch.table_groups && end <= int64_t(batch.table_width) * kPageTokens,
            "a page table is missing or too short");
    const int32_t* table = batch.table(layer_.shape.group, index);
    for (int i = 0; i < chunk.count; i++) {
      const int position = chunk.position + i;
      const int first = !window                ? 0
                        : layer_.shape.chunked ? position - position % window
                                               : std::max(0, position - window + 1);
      const int last = chunk.causal ? position + 1 : layer_.ahead ? std::min(end, position + 1 + layer_.ahead) : end;
      tokens_[chunk.row + i] = {table, position, first, last, 0};
    }
    for (int page = tokens_[chunk.row].first / kPageTokens; page * kPageTokens < end; page++)
      require(layer_.pages.has(table[page]), "a page is outside the cache");
  }

  void assign(const Chunk& chunk) {
    const int end = chunk.row + chunk.count;
    const size_t spans = tokens_[end - 1].end_span() - tokens_[chunk.row].first_span();
    if (chunk.count <= kSplitUpToTokens && spans > 1 &&
        (partial_count_ + spans * chunk.count) * heads_ * partial_bytes_ <= kSplitBytes) {
      for (int row = chunk.row; row < end; row++) split(row);
      return;
    }
    const int balanced = int(step_.batch.tokens.size()) * layer_.kv_heads / (4 * step_.pool.threads());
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
      const int row = i % rows, head = i / rows, position = tokens_[row].position;
      if (row + kRowsAhead < rows)
        for (const Buffer* buffer : {&layer_.keys, &layer_.values})
          for (int at = 0; at < size_; at += kPanelRows)
            __builtin_prefetch(buffer->row(row + kRowsAhead) + head * size_ + at);
      step_.kernels.store_kv[int(layer_.shape.cache)](
          layer_.keys.row(row) + head * size_, layer_.values.row(row) + head * size_, size_, position % kPageTokens,
          page(tokens_[row].table[position / kPageTokens], head));
    });
  }

  Span span_of(const Token& token, int span, int kv_head) const {
    Span out = {{}, size_, layer_.shape.scale};
    for (int i = 0; i <= kSpanPages && span * kSpanPages + i < step_.batch.table_width; i++)
      if (const int number = token.table[span * kSpanPages + i]; layer_.pages.has(number))
        out.pages[i] = page(number, kv_head);
    return out;
  }

  SpanQuery query(int row, int head, int span, Partial* out) const {
    const int start = span * kSpanTokens;
    return {layer_.queries.row(row) + head * size_, std::max(0, tokens_[row].first - start),
            std::min(kSpanTokens, tokens_[row].last - start), out};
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
    const float sink = layer_.sinks.empty() ? 0 : std::exp(layer_.sinks[head] - total.max);
    const float scale = 1 / (total.sum + sink), *values = total.values();
    float* out = layer_.out.row(row) + head * size_;
    for (int i = 0; i < size_; i++) out[i] = values[i] * scale;
  }

  void attend_whole(const Block& block, int kv_head) const {
    const int each = layer_.heads_each, count = block.count * each;
    alignas(64) uint8_t totals[kTaskQueries * Partial::bytes(kMaxHeadSize)], latest[sizeof totals];
    SpanQuery queries[kTaskQueries];
    for (int span = tokens_[block.row].first_span(); span < tokens_[block.row + block.count - 1].end_span(); span++) {
      int active = 0;
      for (int i = 0; i < count; i++)
        if (const int row = block.row + i / each; tokens_[row].sees(span))
          queries[active++] =
              query(row, kv_head * each + i % each, span, nth(span == tokens_[row].first_span() ? totals : latest, i));
      step_.kernels.attend[int(layer_.shape.cache)](span_of(tokens_[block.row], span, kv_head), queries, active);
      for (int i = 0; i < count; i++)
        if (const Token& token = tokens_[block.row + i / each]; token.sees(span) && span != token.first_span())
          step_.kernels.fold(*nth(totals, i), *nth(latest, i), size_);
    }
    for (int i = 0; i < count; i++) finish(*nth(totals, i), block.row + i / each, kv_head * each + i % each);
  }

  void attend_split(const SharedSpan& shared, int kv_head) const {
    SpanQuery queries[kTaskQueries];
    int count = 0;
    for (int row : shared.rows)
      for (int head = kv_head * layer_.heads_each; head < (kv_head + 1) * layer_.heads_each; head++)
        queries[count++] = query(row, head, shared.span, split_partial(row, head, shared.span));
    step_.kernels.attend[int(layer_.shape.cache)](span_of(tokens_[shared.rows[0]], shared.span, kv_head), queries,
                                                  count);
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
  Token* const tokens_;
  std::vector<Block> blocks_;
  std::vector<SharedSpan> shared_;
  std::vector<std::vector<int>> shared_at_;  // For each span, its entries in shared_.
  std::vector<int> split_rows_;
  size_t partial_count_ = 0;
  uint8_t* partials_ = nullptr;
};

// Without its pages.
Layer checked_layer(Buffer queries, Buffer keys, Buffer values, AttentionShape shape, Vector sinks, Buffer out) {
  require(shape.head_size > 0 && shape.head_size <= kMaxHeadSize, "attention heads can be at most 512 wide");
  require(same_shape(queries, out) && same_shape(keys, values) && !queries.wanted && !keys.wanted &&
              keys.width % shape.head_size == 0 && queries.width % keys.width == 0 && shape.window >= 0 &&
              shape.group >= 0,
          "attention does not fit its inputs");
  const int kv_heads = keys.width / shape.head_size, heads_each = queries.width / keys.width;
  const size_t head_bytes = head_page_bytes(shape.head_size, shape.cache);
  require(heads_each <= kTaskQueries, "at most 96 query heads can share a KV head");
  require(sinks.empty() || sinks.size() == size_t(kv_heads * heads_each), "each head needs one sink");
  return {queries, keys, values, out, shape, sinks, {}, kv_heads, heads_each, head_bytes};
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

Op attention(Buffer queries, Buffer keys, Buffer values, AttentionShape shape, Vector sinks, Slots pages, Buffer out) {
  Layer layer = checked_layer(queries, keys, values, shape, sinks, out);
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
