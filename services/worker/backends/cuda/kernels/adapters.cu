// Applies each row's LoRA adapter to a layer's result, on tensor cores. adapters.py has the formula and the shapes,
// but `up` is held as [slots, outputs, rank].
//
// Rows are taken in tiles of 16. There is a block for every row, and the first row of a tile that has some adapter does
// the work of all that share it. So a prompt reads its adapter once for 16 tokens, and decoding reads all at once.
// A sum's order depends only on its length: warps take its stretches in turn, and their parts are added in order.
#include "common.cuh"

using namespace tokenyard;

namespace {

constexpr int kTile = 16, kWarps = 8;
enum AdaptedRows { kEveryRow, kPickedRows, kSampledRows };

// The rows of this block's tile that share its adapter.
struct Sharers {
  int first, slot;
  unsigned mask = 0;  // A bit for each row of the tile, or none if another block has them.

  DEVICE Sharers(const SlotTable& table, const int* slots, const int* sampled_rows, int kind, int rows) {
    const auto adapter_of = [&](int row) {
      const int own = row < rows ? slots[kind == kEveryRow ? row : sampled_rows[row]] : -1;
      return own < 0 ? -1 : table.settings(own).adapter_slot;
    };
    const int row = static_cast<int>(blockIdx.x), place = lane() % kTile;
    first = row / kTile * kTile, slot = adapter_of(row);
    const unsigned same = reduce_lanes<kTile>(adapter_of(first + place) == slot ? 1u << place : 0u, Sum());
    if (slot >= 0 && !(same & ((1u << row % kTile) - 1))) mask = same;
  }

  DEVICE bool has(int place) const { return mask >> place & 1; }
};

struct Parts {
  const float *list, *contents;
  int modules;

  DEVICE int start(int part) const { return static_cast<int>(list[2 * part]); }
  DEVICE AdapterContents of(int slot, int part) const {
    return reinterpret_cast<const AdapterContents*>(contents)[slot * modules + static_cast<int>(list[2 * part + 1])];
  }
  // Each part is cut in stretches of its own. This finds a stretch's part and its first column.
  DEVICE bool locate(int stretch, int size, int count, int& part, int& column) const {
    for (part = 0; part < count; part++) {
      column = start(part) + stretch * size;
      if (column < start(part + 1)) return true;
      stretch -= (start(part + 1) - start(part) + size - 1) / size;
    }
    return false;
  }
};

// Calls write(row, column, sum) for the tile's rows times 16 rows of a matrix, of which it has `count`. Both operands
// take their inputs in the same shuffled order, so that a lane loads 16 bytes at once.
template <class Write>
DEVICE void dots(const Sharers& sharers, const Element* x, const int* picked, const Element* matrix, int count,
                 int inputs, Write write) {
  const Chunk *rows[2], *weights[2];
  UNROLL for (int r = 0; r < 2; r++) {
    const int own = lane() / 4 + 8 * r, row = sharers.first + own;
    rows[r] =
        sharers.has(own) ? reinterpret_cast<const Chunk*>(x + Index(picked ? picked[row] : row) * inputs) : nullptr;
    weights[r] = own < count ? reinterpret_cast<const Chunk*>(matrix + Index(own) * inputs) : nullptr;
  }
  float sums[2][4] = {};
  UNROLL_8 for (int start = 4 * warp(); start < inputs / 8; start += 4 * kWarps) {
    const int at = start + lane() % 4;
    Chunk a[2], b[2];
    UNROLL for (int r = 0; r < 2; r++) {
      a[r] = rows[r] && at < inputs / 8 ? rows[r][at] : Chunk{};
      b[r] = weights[r] && at < inputs / 8 ? weights[r][at] : Chunk{};
    }
    UNROLL for (int k = 0; k < 4; k += 2) {
      const unsigned left[4] = {a[0].at[k], a[1].at[k], a[0].at[k + 1], a[1].at[k + 1]};
      UNROLL for (int n = 0; n < 2; n++) mma(sums[n], left, b[n].at[k], b[n].at[k + 1]);
    }
  }
  float* const of_warps = reinterpret_cast<float*>(shared_memory());
  UNROLL for (int i = 0; i < 8; i++) {
    const int row = lane() / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane() % 4 * 2 + i % 2;
    of_warps[(warp() * kTile + row) * kTile + column] = sums[i / 4][i % 4];
  }
  __syncthreads();
  float total = 0;
  UNROLL for (int own = 0; own < kWarps; own++) total += of_warps[own * kTile * kTile + thread()];
  if (sharers.has(thread() / kTile)) write(sharers.first + thread() / kTile, thread() % kTile, total);
}

}  // namespace

// low[rows, parts, rank] = down(x), with zeros up to a multiple of 16. The grid is rows by those stretches of 16.
extern "C" __global__ void __launch_bounds__(32 * kWarps)
    shrink(Element* low, const Element* x, const Element* down, const float* parts, const float* contents,
           SlotTable table, const int* slots, const int* sampled_rows, int kind, int rows, int part_count, int modules,
           int rank, int inputs) {
  const Sharers sharers(table, slots, sampled_rows, kind, rows);
  if (!sharers.mask) return;
  const int first = static_cast<int>(blockIdx.y) * kTile;
  const int count =
      static_cast<int>(Parts{parts, contents, modules}.of(sharers.slot, first / rank).rank) - first % rank;
  if (count <= 0) return;
  dots(sharers, x, kind == kPickedRows ? sampled_rows : nullptr,
       down + (Index(sharers.slot) * part_count * rank + first) * inputs, count, inputs,
       [&](int row, int column, float sum) { low[Index(row) * part_count * rank + first + column] = narrow(sum); });
}

// y = whole(x), where an adapter replaces a module. The grid is rows by stretches of 16 columns. y has elements or
// floats: one of the two is null.
extern "C" __global__ void __launch_bounds__(32 * kWarps)
    replace(Element* elements, float* floats, const Element* x, const Element* whole, const float* parts,
            const float* contents, SlotTable table, const int* slots, const int* sampled_rows, int kind, int rows,
            int part_count, int modules, int inputs, int outputs) {
  const Sharers sharers(table, slots, sampled_rows, kind, rows);
  const Parts own = {parts, contents, modules};
  int part, first;
  if (!sharers.mask || !own.locate(static_cast<int>(blockIdx.y), kTile, part_count, part, first)) return;
  if (own.of(sharers.slot, part).is_whole == 0.f) return;
  const int count = own.start(part + 1) - first;
  dots(sharers, x, kind == kPickedRows ? sampled_rows : nullptr,
       whole + (Index(sharers.slot) * outputs + first) * inputs, count, inputs, [&](int row, int column, float sum) {
         if (column < count && floats) floats[Index(row) * outputs + first + column] = sum;
         if (column < count && elements) elements[Index(row) * outputs + first + column] = narrow(sum);
       });
}

// y = y * factors + shifts + up(low). The grid is rows by stretches of 32 columns for each warp.
extern "C" __global__ void __launch_bounds__(32 * kWarps)
    expand(Element* elements, float* floats, const Element* low, const Element* up, const float* factors,
           const float* shifts, const float* parts, const float* contents, SlotTable table, const int* slots,
           const int* sampled_rows, int kind, int rows, int part_count, int modules, int rank, int outputs) {
  const Sharers sharers(table, slots, sampled_rows, kind, rows);
  const Parts own = {parts, contents, modules};
  int part, first;
  if (!sharers.mask || !own.locate(static_cast<int>(blockIdx.y) * kWarps + warp(), 32, part_count, part, first)) return;
  const AdapterContents has = own.of(sharers.slot, part);
  if (has.rank == 0.f && has.is_affine == 0.f) return;
  const int end = own.start(part + 1);
  const Index place = Index(sharers.slot) * outputs;
  using Four = Wide<unsigned, 2>;
  float sums[4][4] = {};
  for (int k = lane() % 4 * 4; k < (static_cast<int>(has.rank) + kTile - 1) / kTile * kTile; k += kTile) {
    Four a[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const Index at = (Index(sharers.first + lane() / 4 + 8 * r) * part_count + part) * rank + k;
      a[r] = sharers.has(lane() / 4 + 8 * r) ? *reinterpret_cast<const Four*>(low + at) : Four{};
    }
    const unsigned left[4] = {a[0].at[0], a[1].at[0], a[0].at[1], a[1].at[1]};
    UNROLL for (int n = 0; n < 4; n++) {
      const Four b = *reinterpret_cast<const Four*>(up + (place + min(first + 8 * n + lane() / 4, end - 1)) * rank + k);
      mma(sums[n], left, b.at[0], b.at[1]);
    }
  }
  UNROLL for (int i = 0; i < 16; i++) {
    const int row = lane() / 4 + i / 2 % 2 * 8, column = first + i / 4 * 8 + lane() % 4 * 2 + i % 2;
    if (!sharers.has(row) || column >= end) continue;
    const Index at = Index(sharers.first + row) * outputs + column;
    float y = floats ? floats[at] : widen(elements[at]);
    if (has.is_affine != 0.f) y = fmaf(y, factors[place + column], shifts[place + column]);
    y += sums[i / 4][i % 4];
    if (floats) floats[at] = y;
    if (elements) elements[at] = narrow(y);
  }
}

// After `embed`, on a rank that has `tokens` of them. The grid is rows by stretches of columns.
extern "C" __global__ void adapt_embedding(float* y, const Element* down, const Element* up, const Element* whole,
                                           const float* factors, const float* parts, const float* contents,
                                           SlotTable table, const int* slots, const int* positions, int modules,
                                           int rank, int width, int first_token, int tokens, float scale) {
  const int own = slots[blockIdx.x], column = static_cast<int>(blockIdx.y) * threads() + thread();
  if (own < 0 || column >= width) return;
  const int slot = table.settings(own).adapter_slot, token = table.tokens(own)[positions[blockIdx.x]] - first_token;
  if (slot < 0 || token < 0 || token >= tokens) return;
  const AdapterContents has = Parts{parts, contents, modules}.of(slot, 0);
  const Index at = Index(blockIdx.x) * width + column, place = Index(slot) * width + column;
  float base = has.is_whole != 0.f ? widen(whole[(Index(slot) * tokens + token) * width + column]) * scale : y[at];
  if (has.is_affine != 0.f) base *= factors[place];
  float sum = 0;
  for (int j = 0; j < static_cast<int>(has.rank); j++) {
    sum = fmaf(widen(down[(Index(slot) * rank + j) * tokens + token]), widen(up[place * rank + j]), sum);
  }
  y[at] = fmaf(sum, scale, base);
}
