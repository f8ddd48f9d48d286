#include "thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>

namespace stoker {
namespace {

// Longer than Python takes between two steps, so that workers stay awake through a generation.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kSpinsBeforeYield = 256;

// Yields after a few microseconds, so that the server's own threads get a core.
void relax(int spins) {
  if (spins >= kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

int checked(int threads, int nodes) {
  if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  if (nodes < 1 || threads % nodes) throw std::invalid_argument("each node needs the same number of threads");
  return threads;
}

}  // namespace

ThreadPool::ThreadPool(int threads, int nodes)
    : threads_(checked(threads, nodes)), nodes_(nodes), shares_(new Share[threads]) {
  for (int self = 1; self < threads; self++) workers_.emplace_back([this, self] { work(self); });
}

ThreadPool::~ThreadPool() {
  {
    std::lock_guard lock(sleep_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

bool ThreadPool::pin([[maybe_unused]] int thread, [[maybe_unused]] const std::vector<int>& cpus) {
#if defined(__linux__)
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) CPU_SET(cpu, &set);
  return pthread_setaffinity_np(workers_.at(thread - 1).native_handle(), sizeof set, &set) == 0;
#else
  return false;
#endif
}

void ThreadPool::share(int count, Call call, const void* task) {
  call_ = call, task_ = task;
  used_shares_ = std::min(count, threads_);
  open_shares_.store(used_shares_, std::memory_order_relaxed);
  for (int i = 0; i < used_shares_; i++) {
    shares_[i].next.store(int(int64_t(count) * i / used_shares_), std::memory_order_relaxed);
    shares_[i].end = int(int64_t(count) * (i + 1) / used_shares_);
  }
  job_++;
  if (sleepers_ > 0) {
    std::lock_guard lock(sleep_);
    wake_.notify_all();
  }
  drain(0);
  job_++;
  for (int spins = 0; inside_ > 0; spins += spins < kSpinsBeforeYield) relax(spins);
}

// Counting the open shares spares every thread a look at every other's, which on 64 cores costs more than a short job.
void ThreadPool::drain(int self) {
  constexpr auto relaxed = std::memory_order_relaxed;
  if (self >= used_shares_) return;
  for (int turn = 0; turn < used_shares_ && open_shares_.load(relaxed) > 0; turn++) {
    Share& share = shares_[(self + turn) % used_shares_];
    while (share.next.load(relaxed) < share.end) {
      const int i = share.next.fetch_add(1, relaxed);
      if (i == share.end - 1) open_shares_.fetch_sub(1, relaxed);
      if (i < share.end) call_(task_, i);
    }
  }
}

uint64_t ThreadPool::await_job(uint64_t seen) {
  uint64_t job = seen;
  const auto changed = [&] { return (job = job_) != seen || stopping_; };
  for (int spins = 0; spins < kSpinsBeforeYield; spins++) {
    if (changed()) return job;
    relax(spins);
  }
  for (const auto until = std::chrono::steady_clock::now() + kSpinTime; std::chrono::steady_clock::now() < until;) {
    if (changed()) return job;
    relax(kSpinsBeforeYield);
  }
  std::unique_lock lock(sleep_);
  sleepers_++;
  wake_.wait(lock, changed);
  sleepers_--;
  return job;
}

void ThreadPool::work(int self) {
  for (uint64_t job = 0; !stopping_;) {
    job = await_job(job);
    if (job % 2 == 0) continue;
    inside_++;
    // The job may have closed meanwhile, and then its fields are the caller's again.
    if (job_ == job) drain(self);
    inside_--;
  }
}

}  // namespace stoker
