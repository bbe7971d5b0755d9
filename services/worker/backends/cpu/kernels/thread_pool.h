// Threads that live as long as the back end, and share out the tasks of one op at a time.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

namespace tokenyard {

constexpr int kPausesPerYield = 64;

// Spins until `done`, for up to `limit`. It yields now and then: another service may be waiting for this
// core, or the very thread that this one waits for.
template <class Done>
bool spin_until(Done done, std::chrono::microseconds limit) {
  for (std::chrono::steady_clock::time_point deadline{};;) {
    for (int pauses = 0; pauses < kPausesPerYield; pauses++) {
      if (done()) return true;
      spin_pause();
    }
    const auto now = std::chrono::steady_clock::now();
    if (deadline == decltype(deadline){}) deadline = now + limit;
    if (now > deadline) return false;
    std::this_thread::yield();
  }
}

// Each thread starts on its own run of consecutive tasks, so that it can prefetch the next, and then takes from the
// ends of the others' runs. An op is over when its tasks are, not when every thread has shown up: the other services
// share these cores, and a thread that they displace holds up one task at most.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(runs_.size()); }

  // How many tasks the calling thread has finished. Any thread may ask.
  uint64_t progress() const { return progress_.load(std::memory_order_relaxed); }

  // Calls task(0) to task(count - 1), in no set order, and returns when all have ended. One caller at a time.
  template <class Task>
  void for_each(int count, const Task& task) {
    if (count == 1 || size() == 1) {
      for (int index = 0; index < count; index++) task(index), count_task();
    } else if (count > 0) {
      share(count, &task, [](const void* context, int index) { (*static_cast<const Task*>(context))(index); });
    }
  }

  // The same for tasks too small to hand out singly.
  template <class Task>
  void for_each(int count, int together, const Task& task) {
    for_each((count + together - 1) / together, [&](int group) {
      for (int index = group * together; index < std::min(count, (group + 1) * together); index++) task(index);
    });
  }

 private:
  using Call = void (*)(const void*, int);

  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};  // The end in the upper half, and the next task in the lower.
  };

  void count_task() { progress_.store(progress() + 1, std::memory_order_relaxed); }
  void share(int count, const void* context, Call call);
  void work(int thread);
  void serve(int thread);

  std::vector<Run> runs_;
  std::vector<std::thread> threads_;

  // A thread reads these only while it holds a task, which keeps the op that set them from ending.
  alignas(128) const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint32_t> ops_started_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> closing_{false};

  alignas(128) std::atomic<uint64_t> progress_{0};
  alignas(128) std::atomic<int> unfinished_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// A buffer that its thread keeps from one task to the next. Its contents are whatever was left there.
template <class T>
T* at_least(std::vector<T>& buffer, size_t size) {
  if (buffer.size() < size + kLine) buffer.resize(size + kLine);
  return buffer.data() + (-reinterpret_cast<uintptr_t>(buffer.data()) % kLine) / sizeof(T);
}

}  // namespace tokenyard
