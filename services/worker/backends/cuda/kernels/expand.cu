// out[rows, inputs] = a quantized matrix as elements, with the very bits that linear.cu gives its tensor cores. cuBLAS
// can then multiply it. A thread writes 8 weights, and `eighths` is their number over 8. The rows' factors are left
// out.
#include "codes.cuh"

using namespace tokenyard;

extern "C" __global__ void expand(Element* out, const int* codes, const int* scales, int eighths, int group,
                                  int groups) {
  const int at = static_cast<int>(blockIdx.x) * threads() + thread();
  if (at >= eighths) return;
  const int row = at / (group / 8) / groups, own = at / (group / 8) % groups;
  const unsigned word = scales[row * (kFactorWords + scale_words(groups)) + kFactorWords + own / kGroupsInWord];
  const Scale scale(word >> 8 * (own % kGroupsInWord));
  Chunk chunk = reinterpret_cast<const Chunk*>(codes)[at / kPairsInWord];
  UNROLL for (int t = 0; t < 4; t++) chunk.at[t] = scale.pair(chunk.at[t], at % kPairsInWord);
  reinterpret_cast<Chunk*>(out)[at] = chunk;
}
