// Persistent workers. They spin briefly between jobs, since a decode step is hundreds of short ones, then sleep.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace stoker {

class ThreadPool {
 public:
  // The caller counts as one of the threads. They are in equal runs, one for each node of memory.
  explicit ThreadPool(int threads, int nodes = 1);
  ~ThreadPool();

  int threads() const { return threads_; }
  int nodes() const { return nodes_; }

  // Keeps a worker, from 1, on these processors. False if the system will not.
  bool pin(int thread, const std::vector<int>& cpus);

  // Whoever calls `run` holds this, so that several models can share the pool.
  [[nodiscard]] std::unique_lock<std::mutex> reserve() { return std::unique_lock(caller_); }

  // Calls task(0) to task(count - 1). Each thread starts on its own contiguous share, which keeps its reads
  // sequential, then takes what is left of the others'. A thread that never turns up delays nobody.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1 || threads_ == 1)
      for (int i = 0; i < count; i++) task(i);
    else if (count > 0)
      share(count, [](const void* task, int i) { (*static_cast<const Task*>(task))(i); }, &task);
  }

 private:
  using Call = void (*)(const void*, int);
  struct alignas(64) Share {
    std::atomic<int> next;
    int end;
  };

  void share(int count, Call call, const void* task);
  void drain(int self);
  void work(int self);
  uint64_t await_job(uint64_t seen);

  const int threads_, nodes_;
  const std::unique_ptr<Share[]> shares_;
  std::vector<std::thread> workers_;
  std::mutex caller_, sleep_;
  std::condition_variable wake_;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> sleepers_ = 0;
  alignas(64) std::atomic<uint64_t> job_ = 0;  // Odd while a job is open.
  int used_shares_ = 0;
  Call call_ = nullptr;
  const void* task_ = nullptr;
  // Apart from `job_`, on which every idle worker spins.
  alignas(64) std::atomic<int> inside_ = 0;
  std::atomic<int> open_shares_ = 0;
};

}  // namespace stoker
