// Norms and rotates queries and keys, and writes keys and values to the cache.
#include "ops.h"

namespace tokenyard {
namespace {

// Pair i is from[i * step] and the float `distance` after it. `to` may be `from`.
ALWAYS_INLINE void rotate(float* to, const float* from, const float* angles, int pairs, int step, int distance) {
  _Pragma("GCC ivdep") for (int i = 0; i < pairs; i++) {
    const float a = from[i * step], b = from[i * step + distance], cos = angles[i], sin = angles[pairs + i];
    to[i * step] = a * cos - b * sin;
    to[i * step + distance] = b * cos + a * sin;
  }
}

void rotate_head(float* head, const float* norm, const float* angles, const Attention& attention) {
  if (norm) rms_norm(head, head, norm, attention.head_size, attention.norm_eps);
  rotate(head, head, angles, attention.rotary_size / 2, 1, attention.pair_distance);
}

// The narrow types saturate: one infinity in the cache would turn every later token's attention into NaN.
ALWAYS_INLINE void store_rounded(float* target, Vec v, float) { store(target, v); }
ALWAYS_INLINE void store_rounded(Half* target, Vec v, float) {
  store(target, min(max(v, splat(-65504.f)), splat(65504.f)));
}

ALWAYS_INLINE void store_rounded(Float8* target, Vec v, float scale) { store(target, v / scale); }

template <class T>
void store_key(const Attention& attention, int block, int offset, int head, const float* key) {
  const int size = attention.head_size;
  T* keys = attention.keys<T>(block, head) + offset;
  for (int d = 0; d < size; d += kLanes) {
    T rounded[kLanes];
    store_rounded(rounded, load_up_to(key + d, size - d), attention.key_scale(head));
    for (int lane = 0; lane < std::min(kLanes, size - d); lane++) keys[(d + lane) * kBlockSize] = rounded[lane];
  }
}

template <class T>
void store_value(const Attention& attention, int block, int offset, int head, const float* value) {
  const int size = attention.head_size;
  T* values = attention.values<T>(block, head) + offset * kPanel;
  for (int d = 0; d < size; d += kLanes) {
    store_rounded(values + d / kPanel * kBlockSize * kPanel + d % kPanel, load_up_to(value + d, size - d),
                  attention.value_scale(head));
  }
}

// A token's cosines and sines. With M-RoPE, each pair takes them from the position on its own axis.
const float* angles_of(const Attention& attention, const Batch& batch, int row) {
  const int size = attention.rotary_size, pairs = size / 2;
  const float* angles = attention.rotary_table + int64_t{batch.positions[row]} * size;
  if (!attention.rotary_axes) return angles;
  thread_local std::vector<float> buffer;
  float* mixed = at_least(buffer, size);
  for (int pair = 0; pair < pairs; pair++) {
    const int64_t offset = batch.image_rows[row].rotary_offsets[static_cast<int>(attention.rotary_axes[pair])];
    mixed[pair] = angles[offset * size + pair], mixed[pairs + pair] = angles[offset * size + pairs + pair];
  }
  return mixed;
}

// Calls body(row, position, block, angles). Neighbouring tokens write to the same cache lines of keys, so a task takes
// a block's worth when there are many.
template <class Body>
void for_each_token(ThreadPool& pool, const Attention& attention, const Batch& batch, const Body& body) {
  pool.for_each(batch.tokens, batch.tokens > batch.sequences ? kBlockSize : 4, [&](int row) {
    const int position = batch.positions[row], block = attention.blocks(batch, row)[position / kBlockSize];
    body(row, position, block, angles_of(attention, batch, row));
  });
}

}  // namespace

void rotate_and_store(ThreadPool& pool, const Rows& qkv, const Attention& attention, const Batch& batch) {
  const int size = attention.head_size, heads = attention.heads();
  for_each_token(pool, attention, batch, [&](int row, int position, int block, const float* angles) {
    float* queries = qkv.row(row);
    for (int head = 0; head < heads; head++) rotate_head(queries + head * size, attention.q_norm, angles, attention);
    if (attention.query_scales) {
      for (int i = 0; i < heads * size; i++) queries[i] *= attention.query_scales[position];
    }
    for (int head = 0; head < attention.kv_heads && attention.stores; head++) {
      float *key = queries + (heads + head) * size, *value = key + attention.kv_heads * size;
      rotate_head(key, attention.k_norm, angles, attention);
      if (attention.norms_values) rms_norm(value, value, nullptr, size, attention.norm_eps);
      with_cache_type(attention, [&](auto cached) {
        store_key<decltype(cached)>(attention, block, position % kBlockSize, head, key);
        store_value<decltype(cached)>(attention, block, position % kBlockSize, head, value);
      });
    }
  });
}

void store_latents(ThreadPool& pool, const Rows& queries, const Rows& unfolded, const Rows& latents,
                   const Attention& attention, const Batch& batch) {
  const int heads = attention.heads(), latent = attention.latent_size, pairs = attention.rotary_size / 2;
  const int step = attention.is_interleaved ? 2 : 1, distance = attention.is_interleaved ? 1 : pairs;
  for_each_token(pool, attention, batch, [&](int row, int position, int block, const float* angles) {
    for (int head = 0; head < heads; head++) {
      const float* from = unfolded.row(row) + (head + 1) * (unfolded.width / heads) - attention.rotary_size;
      rotate(queries.row(row) + head * attention.head_size + latent, from, angles, pairs, step, distance);
    }
    float* key = latents.row(row);
    rms_norm(key, key, attention.k_norm, latent, attention.norm_eps);
    rotate(key + latent, key + latent, angles, pairs, step, distance);
    with_cache_type(attention,
                    [&](auto cached) { store_key<decltype(cached)>(attention, block, position % kBlockSize, 0, key); });
  });
}

}  // namespace tokenyard
