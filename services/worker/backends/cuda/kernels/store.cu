// Rotates queries and keys, and writes to the cache, which attention.cu describes. Each grid is rows by groups of
// heads.
#include "cache.cuh"
#include "rotary.cuh"

using namespace tokenyard;

// Norms and rotates the queries of qkv[rows, heads + 2 kv_heads, head_size] in place. Does the same to its keys, and
// caches them and its values. Unless it `stores`, a row has only the queries.
extern "C" __global__ void rotate_and_store(Element* qkv, Cached* keys, Cached* values, SlotTable table,
                                            const int* slots, const int* positions, const float* rotary_table,
                                            const float* q_norm, const float* k_norm, const float* query_scales,
                                            const float* cache_scales, const float* rotary_axes, const int* image_rows,
                                            int heads, int kv_heads, int head_size, int rotary_size, int pair_distance,
                                            int norms_values, int stores, float eps, int block_stride,
                                            int blocks_offset) {
  const int slot = slots[blockIdx.x], position = positions[blockIdx.x], new_heads = stores ? kv_heads : 0;
  if (slot < 0) return;
  const int wanted = (static_cast<int>(blockIdx.y) * threads() + thread()) / kHeadLanes;
  const int head = min(wanted, heads + new_heads - 1), kv_head = max(0, head - heads);
  const bool is_key = head >= heads;
  Element* const own = qkv + (Index(blockIdx.x) * (heads + 2 * new_heads) + head) * head_size;
  const Index block = table.blocks(slot)[blocks_offset + position / kBlockSize];
  const Index at = block * block_stride + (kv_head * kBlockSize + position % kBlockSize) * head_size;
  const CacheScales scales = {cache_scales, kv_heads};
  const float factor = query_scales ? query_scales[position] : 1.f, key_scale = scales.key(kv_head),
              value_scale = scales.value(kv_head);
  const Rotary rotary = {rotary_table, rotary_size,       pair_distance, head_size,
                         eps,          norms_values != 0, rotary_axes,   reinterpret_cast<const ImageRow*>(image_rows)};
  rotary.apply(wanted == head, own, is_key ? k_norm : q_norm, static_cast<int>(blockIdx.x), position,
               is_key ? own + kv_heads * head_size : nullptr, [&](int i, float rotated, float value) {
                 if (is_key) {
                   keys[at + i] = cached_key(rotated, value, key_scale),
                             values[at + i] = finite_cached(value, value_scale);
                 } else {
                   own[i] = narrow(rotated * factor);
                 }
               });
}

// Norms each row of latents[rows, head_size] but for its last `rotary_size` columns, rotates those, and caches it all.
// The last columns of each head of unfolded[rows, heads, unfolded_size] are rotated into those of queries[rows, heads,
// head_size]. A warp takes a head, and the one after the last head takes the latents.
extern "C" __global__ void store_latents(Element* queries, const Element* unfolded, const Element* latents,
                                         Cached* keys, SlotTable table, const int* slots, const int* positions,
                                         const float* rotary_table, const float* k_norm, const float* cache_scales,
                                         int heads, int head_size, int unfolded_size, int rotary_size,
                                         int is_interleaved, float eps, int block_stride, int blocks_offset) {
  const Index row = blockIdx.x;
  const int slot = slots[row], position = positions[row],
            head = static_cast<int>(blockIdx.y) * (threads() / 32) + warp();
  if (slot < 0 || head > heads) return;
  const int latent = head_size - rotary_size, pairs = rotary_size / 2;
  const float* const angles = rotary_table + Index(position) * rotary_size;
  const auto rotated = [&](const Element* from, int i) {
    const int pair = is_interleaved ? i / 2 : i % pairs, apart = is_interleaved ? 1 : pairs;
    const bool is_second = is_interleaved ? i % 2 : i >= pairs;
    const float other = is_second ? widen(from[i - apart]) : -widen(from[i + apart]);
    return widen(from[i]) * angles[pair] + other * angles[pairs + pair];
  };
  if (head < heads) {
    const Element* const from = unfolded + (row * heads + head + 1) * unfolded_size - rotary_size;
    for (int i = lane(); i < rotary_size; i += 32)
      queries[(row * heads + head) * head_size + latent + i] = narrow(rotated(from, i));
    return;
  }

  const Element* const own = latents + row * head_size;
  Cached* const to = keys + Index(table.blocks(slot)[blocks_offset + position / kBlockSize]) * block_stride +
                     position % kBlockSize * head_size;
  float squares = 0;
  UNROLL_8 for (int i = lane(); i < latent; i += 32) squares = fmaf(widen(own[i]), widen(own[i]), squares);
  const float scale = rsqrtf(reduce_lanes(squares, Sum()) / static_cast<float>(latent) + eps),
              key_scale = CacheScales{cache_scales, 1}.key(0);
  UNROLL_8 for (int i = lane(); i < latent; i += 32) to[i] =
      finite_cached(widen(own[i]) * scale * k_norm[i], key_scale);
  for (int i = lane(); i < rotary_size; i += 32)
    to[latent + i] = cached_key(rotated(own + latent, i), scale, key_scale);
}
