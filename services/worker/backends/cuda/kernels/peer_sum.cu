// x[size] = the sum of every tensor-parallel rank's x, from the first rank to the last, in float32.
// backends/peer_sum.py describes the protocol. Here each block runs it on its own, for the same columns whatever the
// size.
#include "common.cuh"

using namespace tokenyard;

namespace {

// What each rank shares with the others. It starts as zeros.
struct alignas(16) Region {
  unsigned sums[BLOCKS];                 // How many this rank has made. They are here so that a graph can replay.
  unsigned arrived[BLOCKS][MOST_RANKS];  // The others write theirs here, so that waiting reads only local memory.

  DEVICE Element* addend(unsigned sum, int capacity) {
    return reinterpret_cast<Element*>(this + 1) + sum % 2 * capacity;
  }
};

}  // namespace

// `addresses` has each rank's region, and then a word in the host's memory, which is set to end all waiting. `size` is
// a multiple of 4.
extern "C" __global__ void sum_over_peers(Element* x, const Index* addresses, int rank, int ranks, int size,
                                          int capacity) {
  const auto region = [&](int of) { return reinterpret_cast<Region*>(addresses[of]); };
  const int first = 4 * (static_cast<int>(blockIdx.x) * threads() + thread()), stride = 4 * BLOCKS * threads();
  const unsigned sum = region(rank)->sums[blockIdx.x] + 1;
  for (int at = first; at < size; at += stride) store4(region(rank)->addend(sum, capacity) + at, load4(x + at));
  __syncthreads();
  if (thread() < ranks) {
    store_release(&region(thread())->arrived[blockIdx.x][rank], sum);
    const unsigned* const theirs = &region(rank)->arrived[blockIdx.x][thread()];
    for (unsigned polls = 1; static_cast<int>(load_acquire(theirs) - sum) < 0; polls++) {
      if (polls % 1024 == 0 && load_acquire(reinterpret_cast<const unsigned*>(addresses[ranks]))) break;
    }
  }
  __syncthreads();
  if (thread() == 0) region(rank)->sums[blockIdx.x] = sum;
  for (int at = first; at < size; at += stride) {
    Floats4 parts[MOST_RANKS];
    UNROLL for (int of = 0; of < MOST_RANKS; of++) {
      if (of < ranks) parts[of] = load4(region(of)->addend(sum, capacity) + at);
    }
    UNROLL for (int i = 4; i < 4 * MOST_RANKS; i++) {
      if (i / 4 < ranks) parts[0].at[i % 4] += parts[i / 4].at[i % 4];
    }
    store4(x + at, parts[0]);
  }
}
