// out[rows, inputs] = a quantized matrix as elements, with the very bits that linear.cu gives its tensor cores. cuBLAS
// can then multiply it. A thread writes 8 weights, and `eighths` is their number over 8.
#include "codes.cuh"

using namespace tokenyard;

extern "C" __global__ void expand(Element* out, const int* codes, const int* scales, int eighths, int group) {
  const int at = static_cast<int>(blockIdx.x) * threads() + thread();
  if (at >= eighths) return;
  const Scale scale(scales[at / (group / 8)]);
  Chunk chunk = reinterpret_cast<const Chunk*>(codes)[at / kPairsInWord];
  UNROLL for (int t = 0; t < 4; t++) chunk.at[t] = scale.pair(chunk.at[t], at % kPairsInWord);
  reinterpret_cast<Chunk*>(out)[at] = chunk;
}
