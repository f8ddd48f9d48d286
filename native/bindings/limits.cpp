#include <atomic>
#include <chrono>

#include "bindings/bindings.h"
#include "kernels.h"
#include "thread_pool.h"

namespace stoker {
namespace {

// What the tasks return between them, a second.
template <class Task>
double rate(ThreadPool& pool, int count, const Task& task) {
  const auto reserved = pool.reserve();
  std::atomic<int64_t> total = 0;
  const auto began = std::chrono::steady_clock::now();
  pool.run(count, [&](int index) { total += task(index); });
  return double(total) / std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

double read_bandwidth(ThreadPool& pool, const std::string& isa, Array<const uint8_t, 1> memory, int streams) {
  if (streams < 1) throw std::invalid_argument("there must be a stream");
  const Kernels& kernels = find_kernels(isa);
  const int count = 16 * pool.threads();
  const size_t part = memory.size() / count / kVectorBytes * kVectorBytes;
  nb::gil_scoped_release released;
  return rate(pool, count, [&](int index) { return kernels.stream(memory.data() + index * part, part, streams); });
}

std::pair<double, double> multiply_add_rates(ThreadPool& pool, const std::string& isa) {
  const Kernels& kernels = find_kernels(isa);
  const auto measure = [&](auto peak) { return rate(pool, 64 * pool.threads(), [&](int) { return peak(400'000); }); };
  return {measure(kernels.float_peak), measure(kernels.integer_peak)};
}

}  // namespace

void bind_limits(nb::module_& module) {
  module.def("read_bandwidth", read_bandwidth, "pool"_a, "isa"_a, "memory"_a, "streams"_a = kStreams);
  module.def("multiply_add_rates", multiply_add_rates, "pool"_a, "isa"_a, WithoutGil());
}

}  // namespace stoker
