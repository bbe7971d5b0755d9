// Choosing experts, bringing rows to them, and adding up what they give. A pair is a token with one of its experts, and
// pair p belongs to token p / chosen. A token's sum goes from its best expert to its last.
#include "common.cuh"

using namespace tokenyard;

namespace {

// A bit for each of the `chosen` groups whose best two keys add up to the most. Of equal groups, the first wins. A lane
// takes a group.
template <class Key>
DEVICE unsigned best_groups(Key key_of, int groups, int size, int chosen) {
  float best = minus_infinity(), second = best;
  for (int i = 0; i < size && lane() < groups; i++) {
    const float key = key_of(lane() * size + i);
    second = fmaxf(second, fminf(best, key)), best = fmaxf(best, key);
  }
  int better = 0;
  for (int apart = 1; apart < 32; apart++) {
    const float theirs = __shfl_xor_sync(kAllLanes, best + second, apart);
    better += (lane() ^ apart) < lane() ? theirs >= best + second : theirs > best + second;
  }
  return reduce_lanes(better < chosen ? 1u << lane() : 0u, Sum());
}

}  // namespace

// From logits[rows, count], fills experts[rows, chosen] and their weights. An expert that another rank has is -1, as
// are those of a row that only pads. A block of one warp takes a row.
extern "C" __global__ void route(int* experts, float* weights, const float* logits, const float* bias,
                                 const float* scales, const int* slots, int count, int chosen, int sigmoid,
                                 int renormalizes, int first_held, int end_held, int groups, int chosen_groups,
                                 float scale) {
  const Index row = blockIdx.x;
  logits += row * count, experts += row * chosen, weights += row * chosen;
  float top = minus_infinity(), total = 0;
  for (int i = lane(); i < count; i += 32) top = fmaxf(top, logits[i]);
  top = reduce_lanes(top, Max());
  const auto score = [&](int i) { return sigmoid ? 1.f / (1.f + expf(-logits[i])) : expf(logits[i] - top); };
  const auto key_of = [&](int i) { return (sigmoid ? score(i) : logits[i]) + (bias ? bias[i] : 0.f); };
  const unsigned allowed = groups > 1 ? best_groups(key_of, groups, count / groups, chosen_groups) : 1u;

  float last_key = -minus_infinity();
  for (int place = 0, last = -1; place < chosen; place++) {
    float best = minus_infinity();
    int at = count;
    for (int i = lane(); i < count; i += 32) {
      const float key = groups == 1 || allowed >> i / (count / groups) & 1 ? key_of(i) : minus_infinity();
      if (key > best && (key < last_key || (key == last_key && i > last))) best = key, at = i;
    }
    last_key = reduce_lanes(best, Max());
    // If only NaN is left, any expert will do: its weight spoils the row.
    last = min(-reduce_lanes(best == last_key ? -at : -count, Max()), count - 1);
    total += score(last);
    if (lane() == 0) {
      weights[place] = score(last) * scale * (scales ? scales[last] : 1.f);
      experts[place] = slots[row] >= 0 && last >= first_held && last < end_held ? last : -1;
    }
  }
  if (!renormalizes) {
    total = 0;
    for (int i = lane(); i < count; i += 32) total += score(i);
    total = sigmoid ? 1.f : reduce_lanes(total, Sum());
  }
  for (int place = 0; place < chosen && lane() == 0; place++) weights[place] /= total;
}

// Lists the pairs expert by expert, in no set order within one, and cuts each expert's into tiles[most_tiles] of
// (expert, first in the list, how many). Spare tiles are empty. One block does it all, with 2 * `count` shared ints.
extern "C" __global__ void sort_pairs(int* pairs, int* tiles, const int* experts, int size, int count, int tile_bits,
                                      int most_tiles) {
  int *const counts = reinterpret_cast<int*>(shared_memory()), *const next = counts + count;
  const int tile_rows = 1 << tile_bits;
  for (int i = thread(); i < count; i += threads()) counts[i] = 0;
  for (int i = thread(); i < 3 * most_tiles; i += threads()) tiles[i] = 0;
  __syncthreads();
  for (int pair = thread(); pair < size; pair += threads()) {
    if (experts[pair] >= 0) atomicAdd(counts + experts[pair], 1);
  }
  __syncthreads();
  for (int expert = thread(); expert < count; expert += threads()) {
    if (counts[expert] == 0) continue;
    int first = 0, tile = 0;
    UNROLL_8 for (int i = 0; i < expert; i++) first += counts[i], tile += (counts[i] + tile_rows - 1) >> tile_bits;
    next[expert] = first;
    for (int done = 0; done < counts[expert]; done += tile_rows, tile++) {
      tiles[3 * tile] = expert, tiles[3 * tile + 1] = first + done;
      tiles[3 * tile + 2] = min(tile_rows, counts[expert] - done);
    }
  }
  __syncthreads();
  for (int pair = thread(); pair < size; pair += threads()) {
    if (experts[pair] >= 0) pairs[atomicAdd(next + experts[pair], 1)] = pair;
  }
}

// out[rows, width] = x[rows / pairs_in_a_row, inputs] with its columns in a submatrix's order, or 0 where it has -1.
// With `experts`, a row takes the order of its own. A block takes a row.
extern "C" __global__ void reorder(Element* out, const Element* x, const int* orders, const int* experts,
                                   const int* places, int place_count, int pairs_in_a_row, int inputs, int width) {
  const int row = static_cast<int>(blockIdx.x), expert = experts ? experts[row] : 0;
  const int place = !experts ? 0 : expert >= 0 && expert < place_count ? places[expert] : -1;
  for (int i = thread(); i < width && place >= 0; i += threads()) {
    const int from = orders[Index(place) * width + i];
    out[Index(row) * width + i] = from < 0 ? Element(0) : x[Index(row / pairs_in_a_row) * inputs + from];
  }
}

// out[tokens, width] = the weighted sum of each token's rows of x[pairs, width], on top of `shared` if there is one.
// The grid is tokens by stretches of columns, of which a thread takes 4; `width` is a multiple of 4.
extern "C" __global__ void combine(Element* out, const Element* x, const Element* shared, const int* experts,
                                   const float* weights, int chosen, int width) {
  const Index token = blockIdx.x;
  const int at = 4 * (static_cast<int>(blockIdx.y) * threads() + thread());
  if (at >= width) return;
  Floats4 sum = shared ? load4(shared + token * width + at) : Floats4{};
  UNROLL_8 for (Index pair = token * chosen; pair < (token + 1) * chosen; pair++) {
    if (experts[pair] < 0) continue;
    const Floats4 own = load4(x + pair * width + at);
    UNROLL for (int j = 0; j < 4; j++) sum.at[j] = fmaf(weights[pair], own.at[j], sum.at[j]);
  }
  store4(out + token * width + at, sum);
}
