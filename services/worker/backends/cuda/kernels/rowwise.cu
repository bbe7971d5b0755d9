// The ops that take each token's row alone. A row's sums have one order, which only its width sets.
#include "output.cuh"
#include "rotary.cuh"

using namespace tokenyard;

// out[rows, width] = each token's row of embedding[tokens, width], which starts at `first_token`, or zeros if it has
// none. A block takes a row; `width` is a multiple of 4.
//
// `features` starts with the address of the step's image features, in two words, or 0. That way a graph can find them.
// It goes on with each token's row among them, or -1.
extern "C" __global__ void embed(float* out, const Element* embedding, SlotTable table, const int* slots,
                                 const int* positions, const int* features, int width, int first_token, int tokens) {
  const int slot = slots[blockIdx.x], token = slot < 0 ? -1 : table.tokens(slot)[positions[blockIdx.x]] - first_token;
  const bool held = token >= 0 && token < tokens;
  const float* const given = reinterpret_cast<const float*>(Index(features[1]) << 32 | unsigned(features[0]));
  const int row = given ? features[2 + blockIdx.x] : -1;
  for (int i = 4 * thread(); i < width; i += 4 * threads()) {
    const Floats4 own = held ? load4(embedding + Index(token) * width + i) : Floats4{};
    store4(out + Index(blockIdx.x) * width + i, row < 0 ? own : load4(given + Index(row) * width + i));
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

// Does to products[rows, outputs] what linear.cu does to its sums, for those of cuBLAS or of several submatrices. They
// are elements or floats: one of the two is null. Gated ones are twice as wide. The grid is rows by stretches of
// columns, of which a thread takes 4; `outputs` is a multiple of 4.
extern "C" __global__ void finish_product(Element* out, float* float_out, const Element* products,
                                          const float* float_products, const float* bias, int outputs, int gated,
                                          int stride, int column) {
  const int row = static_cast<int>(blockIdx.x), first = 4 * (static_cast<int>(blockIdx.y) * threads() + thread());
  if (first >= outputs) return;
  const Index at = Index(row) * outputs * (1 + gated) + first;
  const auto load = [&](Index from) { return products ? load4(products + from) : load4(float_products + from); };
  const Output output(out, float_out, bias, outputs, first, gated, stride, column);
  gated ? output.write_gated(row, load(at), load(at + outputs)) : output.write(row, load(at));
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

// out[size] = the rows of parts[count, size], one from each rank, added from first to last in float32. A thread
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

// Norms and rotates the queries of qkv[rows, heads + 2 kv_heads, head_size] in place. Does the same to its keys, and
// writes them and its values to the cache, which attention.cu describes. The grid is rows by groups of heads.
extern "C" __global__ void rotate_and_store(Element* qkv, Element* keys, Element* values, SlotTable table,
                                            const int* slots, const int* positions, const float* rotary_table,
                                            const float* q_norm, const float* k_norm, int heads, int kv_heads,
                                            int head_size, int rotary_size, float eps, int block_stride,
                                            int blocks_offset) {
  const int slot = slots[blockIdx.x], position = positions[blockIdx.x];
  if (slot < 0) return;
  const int wanted = (static_cast<int>(blockIdx.y) * threads() + thread()) / kHeadLanes;
  const int head = min(wanted, heads + kv_heads - 1);
  const bool is_key = head >= heads;
  Element* const own = qkv + (Index(blockIdx.x) * (heads + 2 * kv_heads) + head) * head_size;
  const Index block = table.blocks(slot)[blocks_offset + position / kBlockSize];
  const Index at = block * block_stride + (max(0, head - heads) * kBlockSize + position % kBlockSize) * head_size;
  Element* const to = is_key ? keys + at : own;
  const Rotary rotary = {rotary_table, rotary_size, head_size, eps};
  rotary.apply(wanted == head ? to : nullptr, own, is_key ? k_norm : q_norm, position, values + at,
               is_key ? own + kv_heads * head_size : nullptr);
}
