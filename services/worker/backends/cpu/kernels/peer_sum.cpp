// x = the sum of every tensor-parallel rank's x, from the first rank to the last. backends/peer_sum.py describes the
// protocol.
#include <cstring>

#include "ops.h"

namespace tokenyard {

// What each rank shares with the others. It starts as zeros, and two buffers follow it.
struct alignas(128) Region {
  std::atomic<uint32_t> sums;

  float* addend(int buffer, int capacity) { return reinterpret_cast<float*>(this + 1) + buffer * capacity; }
};

namespace {

// Ranks with unequal shares wait for each other at every sum, and a sleep would add to that.
constexpr std::chrono::microseconds kSpinForPeers{2000};
constexpr int kRowsInATask = 16;

}  // namespace

int Peers::next_buffer() const { return regions[rank]->sums.load(std::memory_order_relaxed) % 2; }

void Peers::meet() const {
  regions[rank]->sums.fetch_add(1, std::memory_order_release);
  if (!spin_until([&] { return have_arrived(); }, kSpinForPeers)) wait();
}

bool Peers::have_arrived() const {
  const uint32_t own = regions[rank]->sums.load(std::memory_order_relaxed);
  return std::all_of(regions, regions + ranks, [&](const Region* other) {
    return static_cast<int32_t>(other->sums.load(std::memory_order_acquire) - own) >= 0;
  });
}

void sum_over_peers(ThreadPool& pool, const Rows& x, const Peers& peers) {
  for (int first = 0, at_once = peers.capacity / x.width; first < x.size(); first += at_once) {
    const int rows = std::min(at_once, x.size() - first);
    const int buffer = peers.next_buffer();
    const auto addend = [&](int rank, int row) {
      return peers.regions[rank]->addend(buffer, peers.capacity) + row * x.width;
    };
    pool.for_each(rows, kRowsInATask,
                  [&](int row) { std::memcpy(addend(peers.rank, row), x.row(first + row), x.width * sizeof(float)); });
    peers.meet();
    pool.for_each(rows, kRowsInATask, [&](int row) {
      float* const total = x.row(first + row);
      std::memcpy(total, addend(0, row), x.width * sizeof(float));
      for (int rank = 1; rank < peers.ranks; rank++) {
        const float* const added = addend(rank, row);
        for (int i = 0; i < x.width; i++) total[i] += added[i];
      }
    });
  }
}

}  // namespace tokenyard
