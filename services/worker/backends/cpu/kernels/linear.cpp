// out[rows, outputs] = x[rows, inputs] * matrix^T + bias, or silu(gate) * up for a gated matrix.
//
// Weights stay in their stored type and are widened in registers. Each output sums its inputs in order (tile.h), and
// adds the bias last. A task is one panel times a block of rows that fits in the L2 cache.
#include "tile.h"

namespace tokenyard {
namespace {

constexpr int kRowBlockBytes = 384 << 10;
constexpr int kStreamingDistance = 4096;

template <class T>
void multiply_panel(const Rows& out, const Rows& x, const Matrix& matrix, const float* bias, int index, int first_row,
                    int rows) {
  const int depth = matrix.inputs, width = out.width;
  const T* weights = static_cast<const T*>(matrix.data) + int64_t{index} * depth * kPanel;
  const Panel<T, kPanel> panel{weights, weights + kHalfPanel};
  const int low_start = index * (matrix.gated ? kHalfPanel : kPanel);
  const int high_start = low_start + (matrix.gated ? 0 : kHalfPanel);

  // With one pass over the panel, memory sets the pace, so read just ahead. With more, spread the fetching of the
  // next panel over all of them.
  const int tiles = ceil_div(rows, kTileRows), passes = tiles * kStripsPerPanel / strips_for(ceil_div(rows, tiles));
  const int line = kPanel * sizeof(T);
  Lookahead ahead{reinterpret_cast<uintptr_t>(weights) + (passes == 1 ? kStreamingDistance : depth * line),
                  ceil_div(line, passes)};

  for_row_tiles(rows, [&](int first, int count) {
    across_panel(count, [&](auto& tile) INLINED {
      tile.add(x.row(first_row + first), x.stride, panel, depth, ahead);
      alignas(64) float sums[kTileRows][kPanel];
      tile.store_to(sums[0], kPanel);
      for (int row = 0; row < count; row++) {
        float* target = out.row(first_row + first + row);
        for (int at = tile.column; at < tile.column + tile.kStrips * kLanes; at += kLanes) {
          Vec low = load(sums[row] + at), high = load(sums[row] + kHalfPanel + at);
          const int low_at = low_start + at, high_at = high_start + at;
          if (bias && low_at < width) low += load_up_to(bias + low_at, width - low_at);
          if (bias && high_at < width) high += load_up_to(bias + matrix.gated * width + high_at, width - high_at);
          if (matrix.gated) {
            store(target + low_at, low / (1.f + exp(-low)) * high);
          } else {
            store(target + low_at, low);
            store(target + high_at, high);
          }
        }
      }
    });
  });
}

}  // namespace

void linear(ThreadPool& pool, const Rows& out, const Rows& x, const Matrix& matrix, const float* bias) {
  const int rows = *x.count, panels = ceil_div(matrix.outputs, kPanel);
  if (rows == 0) return;
  const int fitting = std::clamp(kRowBlockBytes / int{sizeof(float)} / matrix.inputs, 48, 192);
  const int block = round_up(ceil_div(rows, ceil_div(rows, fitting)), kTileRows);
  const auto multiply = matrix.type == kBFloat16  ? multiply_panel<BFloat>
                        : matrix.type == kFloat16 ? multiply_panel<Half>
                                                  : multiply_panel<float>;
  pool.for_each(ceil_div(rows, block) * panels, [&](int task) {
    const int first_row = task / panels * block;
    multiply(out, x, matrix, bias, task % panels, first_row, std::min(block, rows - first_row));
  });
}

}  // namespace tokenyard
