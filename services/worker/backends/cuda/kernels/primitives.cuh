// All the PTX that the kernels use, for sm_80 and later. The tests' emulator has a file of this name too, which is why
// the kernels include it in angle brackets. BFLOAT16 is 1 or 0: it says which 16-bit type an element is.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define UNROLL_8 _Pragma("unroll 8")

#if BFLOAT16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

namespace tokenyard {

DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

// Where shared_memory() starts, as the copies and the loads of matrices address it.
DEVICE unsigned shared_start() { return static_cast<unsigned>(__cvta_generic_to_shared(shared_memory())); }

template <class T>
DEVICE T* shared_at(unsigned address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Two floats, rounded to the nearest elements. The instruction takes the high one first.
DEVICE unsigned pack(float low, float high) {
  unsigned pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float widen(unsigned short bits) {
#if BFLOAT16
  return __uint_as_float(static_cast<unsigned>(bits) << 16);
#else
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#endif
}

// a * b + c for each of two pairs of elements, rounded once. Subnormals are kept.
DEVICE unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn." ELEMENT "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// A pair's low or high element in both places. As an operand of `fma_pairs`, it costs no instruction.
DEVICE unsigned twice(unsigned pair, int half) {
  unsigned short elements[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(elements[0]), "=h"(elements[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(elements[half]));
  return pair;
}

// (word & mask) ^ bits. With two constants, the compiler would make it two instructions.
DEVICE unsigned masked_xor(unsigned word, unsigned mask, unsigned bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// Between GPUs: what the block wrote before this store is seen by whoever loads the value.
DEVICE void store_release(unsigned* at, unsigned value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" : : "l"(at), "r"(value) : "memory");
}

DEVICE unsigned load_acquire(const unsigned* at) {
  unsigned value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

// Exactly 1 at 0, and 0 at minus infinity.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Hides how a pointer was worked out. The compiler would otherwise add up its terms again at every use.
template <class T>
DEVICE T* settled(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Starts to copy 16 bytes or 4, or if `valid` is false, to write as many zeros without reading.
template <class Unit>
DEVICE void copy_async(unsigned shared, const Unit* global, bool valid) {
  if constexpr (sizeof(Unit) == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(shared), "l"(__cvta_generic_to_global(global)), "r"(valid ? 16 : 0)
                 : "memory");
  } else {
    static_assert(sizeof(Unit) == 4);
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;"
                 :
                 : "r"(shared), "l"(__cvta_generic_to_global(global)), "r"(valid ? 4 : 0)
                 : "memory");
  }
}

// Closes a group of this thread's copies.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the last `kPending`. Other threads see the bytes after a barrier.
template <int kPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads 8x8 matrices, of which lane 8i + r names row r of matrix i. Lane l gets elements 2(l%4) and 2(l%4) + 1 of each
// one's row l/4.
DEVICE void load_matrices(unsigned (&out)[4], unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

DEVICE void load_matrices(unsigned (&out)[2], unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(out[0]), "=r"(out[1])
               : "r"(row)
               : "memory");
}

// The same, but of each one's column l/4.
DEVICE void load_matrices_transposed(unsigned (&out)[4], unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

// sums[16, 8] += a[16, 16] b[16, 8], over a warp. With g = lane / 4 and t = 2 (lane % 4), a lane holds pairs that
// start at: sums (g, t) and (g + 8, t); a (g, t), (g + 8, t), (g, t + 8) and (g + 8, t + 8); b (t, g) and (t + 8, g).
DEVICE void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace tokenyard
