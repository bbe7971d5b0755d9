// Applies each row's LoRA adapter to a layer's result, in place. adapters.py has the formula and the shapes.
//
// A dot product with x sums in one chain for each lane, and then folds the lanes. The product with `up` is one chain
// along the rank. A task is one module of a few rows that share an adapter, so each weight is read once for them.
#include <array>

#include "ops.h"

namespace tokenyard {
namespace {

constexpr int kTile = kAccumulators >= 16 ? 4 : 2;  // Rows at once.
constexpr int kWidth = 4;                           // And as many dot products, or vectors of outputs.
constexpr int kRowsPerTask = 16;
constexpr int kMostRank = 512;
constexpr int kWholeColumnsPerTask = 512;

template <class T>
ALWAYS_INLINE Vec load_elements(const T* p, int count) {
  if (count >= kLanes) return load(p);
  T padded[kLanes] = {};
  std::copy_n(p, std::max(count, 0), padded);
  return load(padded);
}

// out[r][j] = x[r] . matrix[j], for `count` rows of the matrix.
template <int R, class T>
void dots(float* const* out, const float* const* x, const T* matrix, int count, int inputs) {
  for (int first = 0; first < count; first += kWidth) {
    Vec sums[R][kWidth] = {};
    const T* rows[kWidth];
    UNROLL for (int j = 0; j < kWidth; j++) rows[j] = matrix + int64_t{std::min(first + j, count - 1)} * inputs;
    const auto add = [&](int at, int left) INLINED {
      UNROLL for (int j = 0; j < kWidth; j++) {
        const Vec weights = load_elements(rows[j] + at, left);
        UNROLL for (int r = 0; r < R; r++) sums[r][j] = fma(load_elements(x[r] + at, left), weights, sums[r][j]);
      }
    };
    int at = 0;
    for (; at + kLanes <= inputs; at += kLanes) {
      const int64_t read = int64_t{first} * inputs + at * kWidth;
      UNROLL for (int i = 0; i < kWidth * kLanes; i += kLine / sizeof(T)) {
        prefetch(reinterpret_cast<uintptr_t>(matrix) + sizeof(T) * (read + i + kWidth * inputs));
      }
      add(at, kLanes);
    }
    if (at < inputs) add(at, inputs - at);
    UNROLL for (int j = 0; j < kWidth; j++) {
      UNROLL for (int r = 0; r < R; r++) {
        if (first + j < count) out[r][first + j] = sum_lanes(sums[r][j]);
      }
    }
  }
}

// y[r][0 to count] += low[r] * up, whose rows lie `stride` apart. Nothing is written past `count`.
template <int R, class T>
void add_products(float* const* y, const float* const* low, const T* up, int rank, int count, int64_t stride) {
  const auto stretch = [&](int at, int left) INLINED {
    Vec sums[R][kWidth] = {};
    for (int j = 0; j < rank; j++) {
      UNROLL for (int i = 0; i < kWidth * kLanes; i += kLine / sizeof(T)) {
        prefetch(reinterpret_cast<uintptr_t>(up + j * stride + at) + sizeof(T) * (i + 2 * kWidth * kLanes));
      }
      UNROLL for (int v = 0; v < kWidth; v++) {
        const Vec weights = load_elements(up + j * stride + at + v * kLanes, left - v * kLanes);
        UNROLL for (int r = 0; r < R; r++) sums[r][v] = fma(splat(low[r][j]), weights, sums[r][v]);
      }
    }
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int v = 0; v < kWidth; v++) {
        float* own = y[r] + at + v * kLanes;
        if (left >= (v + 1) * kLanes) {
          store(own, load(own) + sums[r][v]);
        } else {
          for (int lane = 0; lane < left - v * kLanes; lane++) own[lane] += sums[r][v][lane];
        }
      }
    }
  };
  int at = 0;
  for (; at + kWidth * kLanes <= count; at += kWidth * kLanes) stretch(at, kWidth * kLanes);
  if (at < count) stretch(at, count - at);
}

// Calls body(first, size) for tiles that cover `rows`, with the size as a constant.
template <int R = kTile, class Body>
ALWAYS_INLINE void for_tiles(int first, int rows, const Body& body) {
  for (; first + R <= rows; first += R) body(first, std::integral_constant<int, R>{});
  if constexpr (R > 1) for_tiles<R - 1>(first, rows, body);
}

template <class Body>
void with_element_type(Type type, const Body& body) {
  type == kBFloat16 ? body(BFloat{}) : type == kFloat16 ? body(Half{}) : body(float{});
}

struct AdapterTask {
  int slot, part, first, rows;  // `first` is its place among the sorted rows.
  int column, columns;
};

template <class T>
void run(const AdapterTask& task, const AdapterStack& stack, float* const* y, const float* const* x) {
  const AdapterContents& contents = stack.of(task.slot, task.part);
  const int64_t slot = task.slot, place = slot * stack.outputs + task.column;
  const int rank = static_cast<int>(contents.rank);
  if (contents.is_whole) {
    const T* whole = static_cast<const T*>(stack.whole) + place * stack.inputs;
    for_tiles(0, task.rows,
              [&](int first, auto size) { dots<size()>(y + first, x + first, whole, task.columns, stack.inputs); });
  }
  for (int row = 0; contents.is_affine && row < task.rows; row++) {
    for (int i = 0; i < task.columns; i++) y[row][i] = y[row][i] * stack.factors[place + i] + stack.shifts[place + i];
  }
  if (!rank) return;
  const T* down = static_cast<const T*>(stack.down) + (slot * stack.part_count + task.part) * stack.rank * stack.inputs;
  const T* up = static_cast<const T*>(stack.up) + slot * stack.rank * stack.outputs + task.column;
  float room[kTile][kMostRank], *low[kTile];
  UNROLL for (int r = 0; r < kTile; r++) low[r] = room[r];
  for_tiles(0, task.rows, [&](int first, auto size) {
    dots<size()>(low, x + first, down, rank, stack.inputs);
    add_products<size()>(y + first, low, up, rank, task.columns, stack.outputs);
  });
}

}  // namespace

void adapt(ThreadPool& pool, const Rows& y, const Rows& x, const AdapterStack& stack, AdaptedRows rows,
           const Batch& batch) {
  static thread_local std::vector<std::pair<int, int>> kept_rows;
  static thread_local std::vector<AdapterTask> kept_tasks;
  auto& sorted = kept_rows;  // Slots and rows. The pool's threads must see this thread's.
  auto& tasks = kept_tasks;
  sorted.clear(), tasks.clear();
  const auto token_of = [&](int row) { return rows == kEveryRow ? row : batch.sampled_rows[row]; };
  for (int row = 0; row < y.size(); row++) {
    const int slot = batch.table.settings(batch.slots[token_of(row)]).adapter_slot;
    if (slot >= 0) sorted.emplace_back(slot, row);
  }
  std::sort(sorted.begin(), sorted.end());
  for (int first = 0, count, total = static_cast<int>(sorted.size()); first < total; first += count) {
    const int slot = sorted[first].first;
    for (count = 1; count < std::min(kRowsPerTask, total - first) && sorted[first + count].first == slot;) count++;
    for (int part = 0; part < stack.part_count; part++) {
      const AdapterContents& contents = stack.of(slot, part);
      const int end = contents.rank || contents.is_affine || contents.is_whole ? stack.start(part + 1) : 0;
      const int step = contents.is_whole ? kWholeColumnsPerTask : stack.outputs;
      for (int at = stack.start(part); at < end; at += step) {
        tasks.push_back({slot, part, first, count, at, std::min(step, end - at)});
      }
    }
  }
  pool.for_each(static_cast<int>(tasks.size()), [&](int index) {
    const AdapterTask& task = tasks[index];
    std::array<float*, kRowsPerTask> outputs;
    std::array<const float*, kRowsPerTask> inputs;
    for (int i = 0; i < task.rows; i++) {
      const int row = sorted[task.first + i].second;
      outputs[i] = y.row(row) + task.column;
      inputs[i] = x.data ? x.row(rows == kPickedRows ? token_of(row) : row) : nullptr;
    }
    with_element_type(stack.type, [&](auto one) { run<decltype(one)>(task, stack, outputs.data(), inputs.data()); });
  });
}

// `stack.inputs` is this rank's number of tokens.
void adapt_embedding(ThreadPool& pool, const Rows& y, const AdapterStack& stack, const Batch& batch, int first_token,
                     float scale) {
  pool.for_each(y.size(), kRowsPerTask, [&](int row) {
    const int64_t slot = batch.table.settings(batch.slots[row]).adapter_slot;
    const int token = batch.table.tokens(batch.slots[row])[batch.positions[row]] - first_token;
    if (slot < 0 || token < 0 || token >= stack.inputs) return;
    with_element_type(stack.type, [&](auto one) {
      using T = decltype(one);
      const AdapterContents& contents = stack.of(slot, 0);
      float *own = y.row(row), room[kMostRank];
      for (int i = 0; contents.is_whole && i < y.width; i += kLanes) {
        const T* whole = static_cast<const T*>(stack.whole) + (slot * stack.inputs + token) * y.width;
        store(own + i, load_elements(whole + i, y.width - i) * scale);
      }
      for (int i = 0; contents.is_affine && i < y.width; i++) own[i] *= stack.factors[slot * y.width + i];
      const int rank = static_cast<int>(contents.rank);
      for (int j = 0; j < rank; j++) {
        const T* down = static_cast<const T*>(stack.down) + (slot * stack.rank + j) * stack.inputs;
        room[j] = load_elements(down + token, 1)[0] * scale;
      }
      const float* low = room;
      const int64_t place = slot * stack.rank * y.width;
      if (rank) add_products<1>(&own, &low, static_cast<const T*>(stack.up) + place, rank, y.width, y.width);
    });
  });
}

}  // namespace tokenyard
