// Runs CUDA source on the CPU: a block at a time, with a fiber for each thread.
//
// It is built to show mistakes, and not to be fast. A warp runs as far as it can before the next one starts, and a
// launch can go backwards, so a missing barrier reads what is not there yet. Shared memory starts as NaN, and so does
// the target of a copy until its thread waits for it. It does not model partial warps, blocks that run at the same
// time, the rounding of tensor cores, or speed.
#pragma once

#include <cstddef>

namespace emulator {

struct Index3 {
  unsigned x, y, z;
};

struct Place {
  Index3 thread, block, block_size, grid_size;
};

extern Place place;  // Of the fiber that is running.

// Return null, or what went wrong.
const char* launch(unsigned grid_x, unsigned grid_y, unsigned threads, unsigned shared_bytes, bool backwards,
                   void (*kernel)(void**), void** arguments);

char* shared_memory();
constexpr unsigned kSharedStart = 1024;  // Its address in the shared window. On a GPU, that is not 0 either.

void wait_for_block();
void pause();

// Each of these waits for the warp's 32 lanes, which must all be in the same one.
unsigned long long shuffle_xor(unsigned long long value, int mask);
void load_matrices(unsigned* out, int count, bool transposed, unsigned row_address);
void mma(float* sums, const unsigned* a, unsigned b0, unsigned b1, bool bfloat16);

void copy_async(unsigned shared_address, const void* bytes, unsigned size);
void commit_copies();
void wait_for_copies(int pending);

float widen(unsigned short bits, bool bfloat16);
unsigned short narrow(float value, bool bfloat16);
unsigned fma_pairs(unsigned a, unsigned b, unsigned c, bool bfloat16);

}  // namespace emulator
