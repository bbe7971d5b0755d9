// The ops that take each token's row alone. A row's sums have one order, which only its width sets.
#include "common.cuh"

using namespace tokenyard;

// out[rows, width] = each token's row of embedding[tokens, width], which starts at `first_token`, or zeros if it has
// none. A block takes a row; `width` is a multiple of 4.
extern "C" __global__ void embed(float* out, const Element* embedding, SlotTable table, const int* slots,
                                 const int* positions, int width, int first_token, int tokens) {
  const int slot = slots[blockIdx.x], token = slot < 0 ? -1 : table.tokens(slot)[positions[blockIdx.x]] - first_token;
  const bool held = token >= 0 && token < tokens;
  for (int i = 4 * thread(); i < width; i += 4 * threads()) {
    store4(out + Index(blockIdx.x) * width + i, held ? load4(embedding + Index(token) * width + i) : Floats4{});
  }
}

// residual[rows, width] += x, if there is one, and out = its RMS norm. A block takes a row; `width` is a multiple of 4.
extern "C" __global__ void add_norm(Element* out, float* residual, const Element* x, const float* weight, int width,
                                    float eps) {
  const Index start = Index(blockIdx.x) * width;
  float squares = 0;
  for (int i = 4 * thread(); i < width; i += 4 * threads()) {
    Floats4 sum = load4(residual + start + i);
    if (x) {
      const Floats4 added = load4(x + start + i);
      UNROLL for (int j = 0; j < 4; j++) sum.at[j] += added.at[j];
      store4(residual + start + i, sum);
    }
    UNROLL for (int j = 0; j < 4; j++) squares = fmaf(sum.at[j], sum.at[j], squares);
  }
  const float scale = rsqrtf(reduce_block(squares, Sum()) / static_cast<float>(width) + eps);
  for (int i = 4 * thread(); i < width; i += 4 * threads()) {
    Floats4 y = load4(residual + start + i);
    const Floats4 weights = load4(weight + i);
    UNROLL for (int j = 0; j < 4; j++) y.at[j] = y.at[j] * scale * weights.at[j];
    store4(out + start + i, y);
  }
}

// x[rows, width] *= factor, for elements or for floats: one of the two is null. The grid is rows by parts of a row.
extern "C" __global__ void scale(Element* elements, float* floats, int width, float factor) {
  const int column = static_cast<int>(blockIdx.y) * threads() + thread();
  if (column >= width) return;
  const Index at = Index(blockIdx.x) * width + column;
  if (floats) {
    floats[at] *= factor;
  } else {
    elements[at] = narrow(widen(elements[at]) * factor);
  }
}

// out[rows, width] = silu(first half) * second half of x[rows, 2 width], for a product by cuBLAS or by submatrices. Our
// linears otherwise do this as they store. A block takes a row; `width` is a multiple of 4.
extern "C" __global__ void gate(Element* out, const Element* x, int width) {
  const Index start = Index(blockIdx.x) * width;
  for (int i = 4 * thread(); i < width; i += 4 * threads()) {
    Floats4 y = load4(x + 2 * start + i);
    const Floats4 up = load4(x + 2 * start + width + i);
    UNROLL for (int j = 0; j < 4; j++) y.at[j] = silu_times(y.at[j], up.at[j]);
    store4(out + start + i, y);
  }
}

// out[rows, 2] = the sums of the squares of qkv[rows, width]'s queries, and of the keys that this rank counts. The grid
// is rows by 2.
extern "C" __global__ void sum_squares(float* out, const Element* qkv, int width, int queries, int keys,
                                       int first_counted) {
  const Element* row = qkv + Index(blockIdx.x) * width;
  const int first = blockIdx.y ? first_counted : 0, end = blockIdx.y ? queries + keys : queries;
  float squares = 0;
  UNROLL_8 for (int i = first + thread(); i < end; i += threads()) squares =
      fmaf(widen(row[i]), widen(row[i]), squares);
  squares = reduce_block(squares, Sum());
  if (thread() == 0) out[2 * Index(blockIdx.x) + blockIdx.y] = squares;
}

// Norms those queries and keys in place, given the sums over all ranks. The grid is rows by stretches of columns.
extern "C" __global__ void normalize(Element* qkv, const float* squares, const float* weight, int width, int queries,
                                     int keys, int all_queries, int all_keys, float eps) {
  const int i = static_cast<int>(blockIdx.y) * threads() + thread(), is_key = i >= queries;
  if (i >= queries + keys) return;
  const float mean = squares[2 * Index(blockIdx.x) + is_key] / static_cast<float>(is_key ? all_keys : all_queries);
  Element& own = qkv[Index(blockIdx.x) * width + i];
  own = narrow(widen(own) * rsqrtf(mean + eps) * weight[i]);
}

// out[size] = the rows of parts[count, size], one from each tensor rank, added from first to last in float32. A thread
// takes 4 columns; `size` is a multiple of 4.
extern "C" __global__ void sum_parts(Element* out, const Element* parts, int count, int size) {
  const Index at = 4 * (Index(blockIdx.x) * threads() + thread());
  if (at >= size) return;
  Floats4 sum = load4(parts + at);
  UNROLL_8 for (int part = 1; part < count; part++) {
    const Floats4 added = load4(parts + Index(part) * size + at);
    UNROLL for (int j = 0; j < 4; j++) sum.at[j] += added.at[j];
  }
  store4(out + at, sum);
}

namespace {

DEVICE float saturate(float x) { return fminf(fmaxf(x, -kLargestElement), kLargestElement); }  // Of NaN too.

}  // namespace

// Norms and rotates the queries of qkv[rows, heads + 2 kv_heads, head_size] in place. Does the same to its keys, and
// writes them and its values to cache[blocks, key or value, kv_heads, kBlockSize, head_size]. The grid is rows by
// groups of heads: a warp takes one query head, or one key head with its values.
//
// Cached values are always finite, because attention multiplies those that a row may not see by 0. A value that was NaN
// makes its key NaN instead, which spoils exactly the rows that do see it.
extern "C" __global__ void rotate_and_store(Element* qkv, Element* cache, SlotTable table, const int* slots,
                                            const int* positions, const float* rotary_table, const float* q_norm,
                                            const float* k_norm, int heads, int kv_heads, int head_size,
                                            int rotary_size, float eps, int block_stride, int blocks_offset) {
  const int slot = slots[blockIdx.x], position = positions[blockIdx.x];
  const int head = static_cast<int>(blockIdx.y) * (threads() / 32) + warp();
  if (slot < 0 || head >= heads + kv_heads) return;
  Element* const own = qkv + (Index(blockIdx.x) * (heads + 2 * kv_heads) + head) * head_size;
  const bool is_key = head >= heads;

  const float* const norm = is_key ? k_norm : q_norm;
  float scale = 1;
  if (norm) {
    float squares = 0;
    for (int i = lane(); i < head_size; i += 32) squares = fmaf(widen(own[i]), widen(own[i]), squares);
    scale = rsqrtf(reduce_lanes(squares, Sum()) / static_cast<float>(head_size) + eps);
  }

  const int plane = kv_heads * kBlockSize * head_size, half = rotary_size / 2;
  Element* keys = nullptr;
  if (is_key) {
    const int within = ((head - heads) * kBlockSize + position % kBlockSize) * head_size;
    keys = cache + Index(table.blocks(slot)[blocks_offset + position / kBlockSize]) * block_stride + within;
  }
  const float* const angles = rotary_table + Index(position) * rotary_size;
  for (int pair = lane(); pair < head_size / 2; pair += 32) {
    const bool rotates = pair < half;
    const int at[2] = {rotates ? pair : 2 * pair, rotates ? pair + half : 2 * pair + 1};
    const float cosine = rotates ? angles[pair] : 1.f, sine = rotates ? angles[half + pair] : 0.f;
    float x[2], values[2] = {};
    UNROLL for (int i = 0; i < 2; i++) {
      x[i] = norm ? widen(own[at[i]]) * scale * norm[at[i]] : widen(own[at[i]]);
      if (is_key) values[i] = widen(own[kv_heads * head_size + at[i]]);
    }
    const float y[2] = {x[0] * cosine - x[1] * sine, x[1] * cosine + x[0] * sine};
    UNROLL for (int i = 0; i < 2; i++) {
      if (is_key) {
        keys[at[i]] = narrow(values[i] != values[i] ? values[i] : y[i] != y[i] ? y[i] : saturate(y[i]));
        keys[plane + at[i]] = narrow(saturate(values[i]));
      } else {
        own[at[i]] = narrow(y[i]);
      }
    }
  }
}
