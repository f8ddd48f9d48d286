#include "plan.h"

#include <chrono>
#include <utility>

namespace stoker {

void Plan::declare(const Buffer& buffer) {
  max_rows_[buffer.wanted] = std::min<size_t>(max_rows_[buffer.wanted], buffer.capacity);
}

void Plan::set_streams(int count, int ahead) {
  require(count >= 1 && count <= kStreams && ahead >= 0, "the streams are out of range");
  streams_ = {count, ahead};
}

void Plan::check(const Batch& batch) const {
  require(batch.tokens.size() <= max_rows_[0] && batch.wanted.size() <= max_rows_[1], "the batch is too large");
  int64_t rows = 0;
  for (const Chunk& chunk : batch.chunks) {
    require(chunk.row == rows && chunk.count > 0, "chunks must follow one another");
    require(chunk.position >= 0 && chunk.position < INT32_MAX - kSpanTokens - chunk.count,
            "a position is out of range");
    rows += chunk.count;
  }
  require(size_t(rows) == batch.tokens.size(), "chunks must cover the tokens");
  for (int row : batch.wanted) require(row >= 0 && row < rows, "a wanted row is outside the batch");
}

void Plan::run(const Batch& batch, int first, int last) {
  using Clock = std::chrono::steady_clock;
  if (last < 0) last = int(ops_.size());
  require(0 <= first && first <= last && size_t(last) <= ops_.size(), "no such operations");
  check(batch);
  const auto reserved = pool_->reserve();
  const Step step = {batch, *pool_, kernels_, scratch_, streams_};
  for (Entry& entry : std::span(ops_).subspan(first, last - first)) {
    const auto began = profiling_ ? Clock::now() : Clock::time_point();
    scratch_.reset();
    entry.op(step);
    if (profiling_) entry.seconds += std::chrono::duration<double>(Clock::now() - began).count();
  }
}

std::vector<std::pair<std::string, double>> Plan::take_profile() {
  const auto reserved = pool_->reserve();
  profiling_ = true;
  std::vector<std::pair<std::string, double>> profile;
  for (Entry& entry : ops_) profile.emplace_back(entry.name, std::exchange(entry.seconds, 0));
  return profile;
}

}  // namespace stoker
