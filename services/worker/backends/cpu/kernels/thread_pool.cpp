#include "thread_pool.h"

#include "simd.h"

namespace tokenyard {
namespace {

// Long enough to bridge the host's work between two steps.
constexpr std::chrono::microseconds kSpinBeforeSleep{300};

// Returns a task from the front or the back of a run, or -1.
int take(std::atomic<uint64_t>& bounds, bool front) {
  for (uint64_t seen = bounds.load(std::memory_order_relaxed);;) {
    const uint32_t next = static_cast<uint32_t>(seen), end = seen >> 32;
    if (next >= end) return -1;
    if (bounds.compare_exchange_weak(seen, front ? seen + 1 : seen - (uint64_t{1} << 32)))
      return front ? next : end - 1;
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) : runs_(threads) {
  for (int thread = 1; thread < threads; thread++) threads_.emplace_back([this, thread] { serve(thread); });
}

ThreadPool::~ThreadPool() {
  {
    std::lock_guard lock(mutex_);
    closing_ = true;
    ops_started_++;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::share(int count, const void* context, Call call) {
  context_ = context;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const uint64_t tasks = count, threads = size();
  for (uint64_t thread = 0; thread < threads; thread++) {
    const uint64_t first = tasks * thread / threads, end = tasks * (thread + 1) / threads;
    runs_[thread].bounds.store(end << 32 | first, std::memory_order_release);
  }
  ops_started_++;
  if (sleepers_ > 0) {
    {
      std::lock_guard lock(mutex_);
    }  // Whoever has counted itself a sleeper is now waiting.
    wake_.notify_all();
  }
  work(0);
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; }, kSpinBeforeSleep)) {
    std::this_thread::sleep_for(std::chrono::microseconds{20});  // An idle core draws a displaced thread over.
  }
}

void ThreadPool::work(int thread) {
  int finished = 0;
  for (int offset = 0; offset < size(); offset++) {
    std::atomic<uint64_t>& bounds = runs_[(thread + offset) % size()].bounds;
    for (int task; (task = take(bounds, offset == 0)) >= 0; finished++) {
      call_(context_, task);
      if (thread == 0) count_task();
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = 0; !closing_;) {
    const auto started = [&] { return ops_started_ != seen; };
    if (!spin_until(started, kSpinBeforeSleep)) {
      std::unique_lock lock(mutex_);
      sleepers_++;
      wake_.wait(lock, started);
      sleepers_--;
    }
    seen = ops_started_;
    work(thread);
  }
}

}  // namespace tokenyard
