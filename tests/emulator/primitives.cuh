// Stands in for the kernels' own primitives.cuh, and for what a CUDA compiler gives without being asked.
#pragma once

#include <string.h>

#include <utility>

#include "runtime.h"

// <math.h> would take longer to compile than some kernels do.
extern "C" float expf(float), exp2f(float), logf(float), log1pf(float), sqrtf(float), fabsf(float), tanhf(float),
    erff(float), fmaxf(float, float), fminf(float, float), fmaf(float, float, float);

#define __global__
#define __launch_bounds__(...)
#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define UNROLL_8

#define threadIdx emulator::place.thread
#define blockIdx emulator::place.block
#define blockDim emulator::place.block_size
#define gridDim emulator::place.grid_size

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline int atomicAdd(int* at, int value) { return std::exchange(*at, *at + value); }
inline int atomicOr(int* at, int value) { return std::exchange(*at, *at | value); }
inline unsigned atomicInc(unsigned* at, unsigned last) { return std::exchange(*at, *at >= last ? 0 : *at + 1); }
inline void __threadfence() {}
inline void __syncwarp() { emulator::shuffle_xor(0, 0); }
inline void __syncthreads() { emulator::wait_for_block(); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned chosen = 0;
  for (int i = 0; i < 4; i++) chosen |= ((1ull * high << 32 | low) >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i;
  return chosen;
}

inline float __uint_as_float(unsigned bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned __float_as_uint(float value) {
  unsigned bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  static_assert(sizeof value <= 8);
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle_xor(bits, mask);
  memcpy(&value, &bits, sizeof value);
  return value;
}

namespace tokenyard {

using emulator::commit_copies, emulator::shared_memory;

inline unsigned shared_start() { return emulator::kSharedStart; }
inline float widen(unsigned short bits) { return emulator::widen(bits, BFLOAT16); }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline unsigned pack(float low, float high) {
  return emulator::narrow(low, BFLOAT16) | unsigned(emulator::narrow(high, BFLOAT16)) << 16;
}

inline unsigned fma_pairs(unsigned a, unsigned b, unsigned c) { return emulator::fma_pairs(a, b, c, BFLOAT16); }
inline unsigned twice(unsigned pair, int half) { return (pair >> 16 * half & 0xffff) * 0x10001u; }
inline unsigned masked_xor(unsigned word, unsigned mask, unsigned bits) { return (word & mask) ^ bits; }
inline void store_release(unsigned* at, unsigned value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }

// The rank that this one waits for may need the core.
inline unsigned load_acquire(const unsigned* at) { return emulator::pause(), __atomic_load_n(at, __ATOMIC_ACQUIRE); }

template <class T>
T* shared_at(unsigned address) {
  return reinterpret_cast<T*>(shared_memory() + (address - shared_start()));
}

template <class T>
T* settled(T* pointer) {
  return pointer;
}

// The source is read here, where the sanitizers check its bounds and its alignment.
template <class Unit>
void copy_async(unsigned shared, const Unit* global, bool valid) {
  const Unit unit = valid ? *global : Unit{};
  emulator::copy_async(shared, &unit, sizeof unit);
}

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

template <int kCount>
void load_matrices(unsigned (&out)[kCount], unsigned row) {
  emulator::load_matrices(out, kCount, false, row);
}

inline void load_matrices_transposed(unsigned (&out)[4], unsigned row) { emulator::load_matrices(out, 4, true, row); }

inline void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  emulator::mma(sums, a, b0, b1, BFLOAT16);
}

}  // namespace tokenyard

namespace emulator {

// A kernel, called as the driver calls one: with an array of pointers to its arguments.
template <auto kKernel>
struct Entry;

template <class... Parameters, void (*kKernel)(Parameters...)>
struct Entry<kKernel> {
  static constexpr int kSizes[] = {sizeof(Parameters)..., 0};

  static void call(void** arguments) { unpack(arguments, std::index_sequence_for<Parameters...>()); }

  template <size_t... kIndices>
  static void unpack(void** arguments, std::index_sequence<kIndices...>) {
    kKernel(*static_cast<Parameters*>(arguments[kIndices])...);
  }
};

}  // namespace emulator

#define EXPORT_KERNEL(name)                                                                                      \
  extern "C" __attribute__((visibility("default"))) const int* sizes_of_##name() {                               \
    return emulator::Entry<name>::kSizes;                                                                        \
  }                                                                                                              \
  extern "C" __attribute__((visibility("default"))) const char* launch_##name(                                   \
      unsigned grid_x, unsigned grid_y, unsigned threads, unsigned shared, bool backwards, void** arguments) {   \
    return emulator::launch(grid_x, grid_y, threads, shared, backwards, emulator::Entry<name>::call, arguments); \
  }
