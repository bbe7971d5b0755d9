// The ops that take each token's row alone. A row's sums have one order, which only its width sets.
#include "output.cuh"

using namespace tokenyard;

// Four weights of a matrix of 8-bit integers, from its element `at`. codes.cuh has the layout.
DEVICE Floats4 load4(const int* codes, const int* scales, Index at, int group) {
  const unsigned word = scales[at / group];
  const float zero = widen(static_cast<Element>(word)) - (BFLOAT16 ? -128.f : 1024.f);
  Floats4 x;
  UNROLL for (int j = 0; j < 4; j++) {
    const unsigned code = codes[at / 16 * 4 + at % 8 / 2 + j / 2] >> (16 * (j % 2) + 8 * (at / 8 % 2)) & 255;
    x.at[j] = (static_cast<float>(code) - zero) * widen(static_cast<Element>(word >> 16));
  }
  return x;
}

// out[rows, width] = `scale` times each token's row of embedding[tokens, width], which starts at `first_token`, or
// zeros if it has none. A row with an image's features gets their columns from `first_column` on, unless `stand_in` is
// a token for it. A block takes a row; `width` is a multiple of 4. A quantized table comes as `codes` instead.
//
// `features` starts with the address of the step's image features, in two words, or 0. That way a graph can find them.
// It goes on with their width, and each token's row among them, or -1.
extern "C" __global__ void embed(float* out, const Element* embedding, const int* codes, const int* scales, int group,
                                 SlotTable table, const int* slots, const int* positions, const int* features,
                                 int width, int first_token, int tokens, float scale, int stand_in, int first_column) {
  const float* const given = reinterpret_cast<const float*>(Index(features[1]) << 32 | unsigned(features[0]));
  const int row = given ? features[3 + blockIdx.x] : -1, slot = slots[blockIdx.x];
  const int token = (slot < 0 ? -1 : row < 0 ? table.tokens(slot)[positions[blockIdx.x]] : stand_in) - first_token;
  const bool held = token >= 0 && token < tokens;
  for (int i = 4 * thread(); i < width; i += 4 * threads()) {
    const Index at = Index(token) * width + i;
    Floats4 own = !held ? Floats4{} : codes ? load4(codes, scales, at, group) : load4(embedding + at);
    UNROLL for (int j = 0; j < 4; j++) own.at[j] *= scale;
    if (row >= 0 && stand_in < 0) own = load4(given + Index(row) * features[2] + first_column + i);
    store4(out + Index(blockIdx.x) * width + i, own);
  }
}

// residual[rows, width] += x, and out = its RMS norm. Either of the two may be null. A block takes a row; `width` is a
// multiple of 4.
extern "C" __global__ void add_norm(Element* out, float* residual, const Element* x, const float* weight, int width,
                                    float eps) {
  const Index start = Index(blockIdx.x) * width;
  const auto load = [&](int i) { return residual ? load4(residual + start + i) : load4(x + start + i); };
  float squares = 0;
  for (int i = 4 * thread(); i < width; i += 4 * threads()) {
    Floats4 sum = load(i);
    if (residual && x) {
      const Floats4 added = load4(x + start + i);
      UNROLL for (int j = 0; j < 4; j++) sum.at[j] += added.at[j];
      store4(residual + start + i, sum);
    }
    UNROLL for (int j = 0; j < 4; j++) squares = fmaf(sum.at[j], sum.at[j], squares);
  }
  const float scale = rsqrtf(reduce_block(squares, Sum()) / static_cast<float>(width) + eps);
  for (int i = 4 * thread(); i < width; i += 4 * threads()) {
    Floats4 y = load(i);
    const Floats4 weights = load4(weight + i);
    UNROLL for (int j = 0; j < 4; j++) y.at[j] = y.at[j] * scale * weights.at[j];
    store4(out + start + i, y);
  }
}

namespace {

// For the kernels that take each number alone. Their grid is rows by stretches of columns, and a thread takes one.
DEVICE int own_column() { return static_cast<int>(blockIdx.y) * threads() + thread(); }
DEVICE Index own_place(int width) { return Index(blockIdx.x) * width + own_column(); }

// x[rows, width] = change(x, place), for elements or for floats: one of the two is null.
template <class Change>
DEVICE void change_each(Element* elements, float* floats, int width, Change change) {
  if (own_column() >= width) return;
  const Index at = own_place(width);
  const float changed = change(floats ? floats[at] : widen(elements[at]), at);
  if (floats) floats[at] = changed;
  if (elements) elements[at] = narrow(changed);
}

}  // namespace

extern "C" __global__ void scale(Element* elements, float* floats, int width, float factor) {
  change_each(elements, floats, width, [&](float x, Index) { return x * factor; });
}

// `factor` is null, or one number that multiplies the sums.
extern "C" __global__ void add(Element* elements, float* floats, int width, const Element* x, const float* factor) {
  change_each(elements, floats, width,
              [&](float total, Index at) { return (total + widen(x[at])) * (factor ? *factor : 1.f); });
}

// Adds the columns from `first_column` of wide[rows, wide_width].
extern "C" __global__ void add_columns(float* total, int width, const float* wide, int wide_width, int first_column) {
  if (own_column() < width) total[own_place(width)] += wide[own_place(wide_width) + first_column];
}

extern "C" __global__ void soft_cap(Element* elements, float* floats, int width, float cap) {
  change_each(elements, floats, width, [&](float x, Index) {
    return cap - __fdividef(2 * cap, fast_exp2(__fdividef(2 * kLog2E * x, cap)) + 1.f);
  });
}

// With the columns from `first_column` of gated[rows, gated_width].
extern "C" __global__ void gate(Element* elements, float* floats, int width, const float* gated, int gated_width,
                                int first_column, float slope, float cubic, float limit, float shift) {
  const Gating gating = {slope, cubic, limit, shift};
  change_each(elements, floats, width,
              [&](float x, Index) { return gating(x, gated[own_place(gated_width) + first_column]); });
}

extern "C" __global__ void square_relu(Element* elements, float* floats, int width) {
  change_each(elements, floats, width, [&](float x, Index) { return x < 0.f ? 0.f : x * x; });
}

// With gates[rows, gates_width], which has a column for each, or one for all.
extern "C" __global__ void multiply_by_sigmoid(Element* elements, float* floats, int width, const Element* gates,
                                               int gates_width) {
  change_each(elements, floats, width, [&](float x, Index at) {
    return __fdividef(x, 1.f + fast_exp2(-kLog2E * widen(gates[gates_width == 1 ? Index(blockIdx.x) : at])));
  });
}

// The next two are as in ops.py, with ring[slots, length, width].
extern "C" __global__ void previous_rows(Element* out, const Element* x, const float* ring, const int* slots,
                                         const int* positions, int width, int length) {
  const int row = static_cast<int>(blockIdx.x), slot = slots[row];
  if (own_column() >= width) return;
  const Index kept = (Index(max(slot, 0)) * length + (positions[row] + length - 1) % length) * width + own_column();
  out[own_place(width)] = row && slots[row - 1] == slot ? x[own_place(width) - width] : narrow(ring[kept]);
}

extern "C" __global__ void keep_rows(const Element* x, float* ring, const int* slots, const int* positions, int rows,
                                     int width, int length) {
  const int row = static_cast<int>(blockIdx.x), slot = slots[row];
  if (own_column() >= width || slot < 0 || (row + length < rows && slots[row + length] == slot)) return;
  const float own = widen(x[own_place(width)]);
  ring[(Index(slot) * length + positions[row] % length) * width + own_column()] = own - own == 0.f ? own : 0.f;
}

extern "C" __global__ void narrow_rows(Element* elements, int width, const float* x) {
  if (own_column() < width) elements[own_place(width)] = narrow(x[own_place(width)]);
}

// Does to products[rows, outputs] what linear.cu does to its sums, for those of cuBLAS or of several submatrices. They
// are elements or floats: one of the two is null. Gated ones are twice as wide. The grid is rows by stretches of
// columns, of which a thread takes 4; `outputs` is a multiple of 4.
extern "C" __global__ void finish_product(Element* out, float* float_out, const Element* products,
                                          const float* float_products, const float* bias, const int* factors,
                                          int factor_stride, int outputs, int gated, float slope, float cubic,
                                          float limit, float shift, int stride, int column) {
  const int row = static_cast<int>(blockIdx.x), first = 4 * (static_cast<int>(blockIdx.y) * threads() + thread());
  if (first >= outputs) return;
  const Index at = Index(row) * outputs * (1 + gated) + first;
  const auto load = [&](Index from) { return products ? load4(products + from) : load4(float_products + from); };
  const Output output(out, float_out, bias, {factors, factor_stride}, outputs, first, gated, stride, column);
  gated ? output.write_gated(row, load(at), load(at + outputs), {slope, cubic, limit, shift})
        : output.write(row, load(at));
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
