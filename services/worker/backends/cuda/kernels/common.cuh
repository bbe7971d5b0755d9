// What the kernels share: elements, wide loads and stores, reductions, and tiles in shared memory.
//
// They are compiled with no contraction of multiplies and adds, so a sum's order is the one written here.
// A row whose slot is below 0 only pads a batch to the size of a graph.
#pragma once

#include <primitives.cuh>

#define TOKENYARD_FUNCTION DEVICE
#include "slot_table.h"

namespace tokenyard {

using Element = unsigned short;
using Index = long long;

constexpr unsigned kAllLanes = 0xffffffffu;
constexpr unsigned kBoth = 0x00010001u, kSigns = 0x8000u * kBoth;  // The signs alone are -0, which adds nothing.
constexpr float kLog2E = 1.44269504f;
constexpr float kLargestElement = BFLOAT16 ? 3.38953139e38f : 65504.f;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }
DEVICE Element narrow(float x) { return static_cast<Element>(pack(x, 0.f)); }
DEVICE int thread() { return static_cast<int>(threadIdx.x); }
DEVICE int threads() { return static_cast<int>(blockDim.x); }
DEVICE int lane() { return static_cast<int>(threadIdx.x % 32); }
DEVICE int warp() { return static_cast<int>(threadIdx.x / 32); }

// Values that move in one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Wide {
  T at[kCount];
};
using Floats2 = Wide<float, 2>;
using Floats4 = Wide<float, 4>;
using Chunk = Wide<unsigned, 4>;

DEVICE Floats4 load4(const float* from) { return *reinterpret_cast<const Floats4*>(from); }

DEVICE Floats4 load4(const Element* from) {
  const Wide<unsigned, 2> pairs = *reinterpret_cast<const Wide<unsigned, 2>*>(from);
  Floats4 x;
  UNROLL for (int i = 0; i < 4; i++) x.at[i] = widen(static_cast<Element>(pairs.at[i / 2] >> i % 2 * 16));
  return x;
}

DEVICE void store4(float* to, const Floats4& x) { *reinterpret_cast<Floats4*>(to) = x; }

DEVICE void store4(Element* to, const Floats4& x) {
  *reinterpret_cast<Wide<unsigned, 2>*>(to) = {{pack(x.at[0], x.at[1]), pack(x.at[2], x.at[3])}};
}

// As in gating.py. A NaN passes through.
struct Gating {
  float slope, cubic, limit, shift;

  DEVICE float operator()(float gate, float up) const {
    gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
    return __fdividef(gate, 1.f + fast_exp2(-gate * fmaf(gate * cubic, gate, slope) * kLog2E)) * (up + shift);
  }
};

struct Sum {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Over each `kLanes` neighbouring lanes, as a fixed tree. All of them get the same bits.
template <int kLanes = 32, class T, class Op>
DEVICE T reduce_lanes(T value, Op op) {
  UNROLL for (int apart = 1; apart < kLanes; apart *= 2) value = op(value, __shfl_xor_sync(kAllLanes, value, apart));
  return value;
}

// Over the block, for values where 0 changes nothing. It uses the first `kReduceBytes` of shared memory.
constexpr int kReduceBytes = 256;

template <class T, class Op>
DEVICE T reduce_block(T value, Op op) {
  T* of_warps = reinterpret_cast<T*>(shared_memory());
  value = reduce_lanes(value, op);
  if (lane() == 0) of_warps[warp()] = value;
  __syncthreads();
  value = lane() < threads() / 32 ? of_warps[lane()] : T(0);
  __syncthreads();
  return reduce_lanes(value, op);
}

// Rows of elements in shared memory, cut in chunks of 16 bytes. Each row permutes its chunks, so that the eight rows of
// a matrix lie in different banks. A tile starts at a multiple of 128 bytes.
//
// A thread finds its own first address once, and gets the others from it by an exclusive or and a constant. Written as
// plain sums, the compiler would keep every one of them in a register of its own.
template <int kColumns>
struct SharedTile {
  static_assert(kColumns % 64 == 0, "the permutation spans eight chunks");
  static constexpr int kChunks = kColumns / 8, kRowBytes = kColumns * 2;

  static DEVICE unsigned offset(int row, int chunk) { return row * kRowBytes + (chunk ^ (row & 7)) * 16; }

  // The chunk that this thread copies first, where a block copies whole rows at once.
  static DEVICE unsigned own_chunk() { return offset(thread() / kChunks, thread() % kChunks); }
  // The same chunk, a multiple of those rows further down.
  static DEVICE unsigned below(unsigned address, int rows) { return (address ^ rows % 8 * 16) + rows * kRowBytes; }

  // What this lane names, to load the first 16x16 square as four matrices...
  // ...column by column: mma's first operand, or, transposed, its second for two tiles of columns.
  static DEVICE unsigned by_columns() { return offset(lane() % 16, lane() / 16); }
  // ...row by row: mma's second operand, for two tiles of rows.
  static DEVICE unsigned by_rows() { return offset(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2); }
  // The same place in another square.
  static DEVICE unsigned square(unsigned address, int down, int across) {
    return (address ^ across % 4 * 32) + across / 4 * 128 + down * 16 * kRowBytes;
  }
};

}  // namespace tokenyard
