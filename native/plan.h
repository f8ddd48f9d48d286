// A list of operations, replayed in one call.
#pragma once

#include <string>

#include "step.h"

namespace stoker {

class Plan {
 public:
  Plan(std::shared_ptr<ThreadPool> pool, const std::string& kernels) : pool_(pool), kernels_(find_kernels(kernels)) {}

  // Every buffer that an operation touches must be declared, so that a batch too large for it is refused.
  void declare(const Buffer& buffer);
  void add(std::string name, Op op) { ops_.push_back({std::move(name), std::move(op), 0}); }
  size_t size() const { return ops_.size(); }
  void set_streams(int count, int ahead);
  // Operations [first, last), or to the end if `last` is negative.
  void run(const Batch& batch, int first = 0, int last = -1);

  // Each operation's name and the seconds spent in it since the last call. Timing starts with the first call.
  std::vector<std::pair<std::string, double>> take_profile();

 private:
  struct Entry {
    std::string name;
    Op op;
    double seconds;
  };

  void check(const Batch& batch) const;

  std::shared_ptr<ThreadPool> pool_;
  const Kernels& kernels_;
  std::vector<Entry> ops_;
  Scratch scratch_;
  Streams streams_;
  size_t max_rows_[2] = {SIZE_MAX, SIZE_MAX};
  bool profiling_ = false;
};

}  // namespace stoker
