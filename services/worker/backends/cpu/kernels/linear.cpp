// out[rows, outputs] = x[rows, inputs] * matrix^T + bias. Half of a gated matrix gates the other half.
//
// Weights stay in their stored type and are widened in registers. Each output sums its inputs in order (tile.h and
// quantized.h), and adds the bias last. A task is one panel times a block of rows that fits in the L2 cache, and that
// share an expert, or a few panels times a single row.
#include "bfloat_dot.h"
#include "compact.h"
#include "one_row.h"
#include "quantized.h"
#include "tile.h"

namespace tokenyard {
namespace {

constexpr int kRowBlockBytes = 384 << 10;
constexpr int kMostRows = 192;
constexpr int kStreamingDistance = 4096;
constexpr int kMostStreamingRows = kLanes == 16 ? 8 : 4;  // Expanding needs registers too.
constexpr int kMostStreamingTiles = 3;                    // More do better to share one expansion.

using Sums = float (*)[kPanel];

template <class T>
void multiply_plain(Sums sums, const float* x, int stride, int rows, const Matrix& matrix, int index) {
  const int depth = matrix.inputs;
  const T* weights = matrix.panel<T>(index);
  const Panel<T, kPanel> panel{weights, weights + kHalfPanel};

  // With one pass over the panel, memory sets the pace, so read just ahead. With more, spread the fetching of the
  // next panel over all of them.
  const int passes = passes_for(rows), line = kPanel * sizeof(T);
  Lookahead ahead{reinterpret_cast<uintptr_t>(weights) + (passes == 1 ? kStreamingDistance : depth * line),
                  ceil_div(line, passes)};

  for_row_tiles(rows, [&](int first, int count) {
    across_panel(count, [&](auto& tile) INLINED {
      tile.add(x + int64_t{first} * stride, stride, panel, depth, ahead);
      tile.store_to(sums[first], kPanel);
    });
  });
}

// Sums over a stretch of weights that were expanded, on top of the earlier stretches' if it `goes_on`.
template <class T>
NEVER_INLINE void add_expanded(Sums sums, const float* x, int stride, int rows, const T* weights, int depth,
                               bool goes_on, Lookahead& kept) {
  Lookahead ahead = kept;
  for_row_tiles(rows, [&](int first, int count) {
    across_panel(count, [&](auto& tile) INLINED {
      if (goes_on) tile.load_from(sums[first], kPanel);
      tile.add(x + int64_t{first} * stride, stride, Panel<T, kPanel>{weights, weights + kHalfPanel}, depth, ahead);
      tile.store_to(sums[first], kPanel);
    });
  });
  kept = ahead;
}

// One tile's rows take each weight as it is expanded, with memory fetched as multiply_plain does it. A tile of half
// the panel's width takes `kHalf`.
template <int R, int kHalf>
NEVER_INLINE void stream_compact(Sums sums, const float* x, int64_t stride, const BFloat* weights, int depth) {
  constexpr int kStrips = Tile<R>::kStrips;
  const uintptr_t start = reinterpret_cast<uintptr_t>(weights), room = depth * kPanel * sizeof(BFloat);
  const uintptr_t size = reinterpret_cast<const CompactHeader*>(weights)->size;
  Tile<R> tile{kHalf * kStrips * kLanes};
  const auto add = [&](int64_t k, int strip, Bits pairs) INLINED {
    tile.add_strip(x + k, stride, strip % kStrips, low_weights(pairs), high_weights(pairs));
  };
  if constexpr (kStrips == kStripsPerPanel) {
    CompactPanel(weights).expand(depth, add, [&](const char* step) INLINED {
      uintptr_t ahead = reinterpret_cast<uintptr_t>(step) + kStreamingDistance;
      ahead += ahead >= start + size ? room - size : 0;
      UNROLL for (size_t at = 0; at < 3 * sizeof(Bytes); at += kLine) prefetch(ahead + at);
    });
  } else {
    Lookahead ahead{start + room + kHalf * size / 2, ceil_div(size / 2, depth / kStepDepth)};
    CompactPanel(weights).expand<kHalf, kHalf + 1>(depth, add, [&](const char*) INLINED { ahead.fetch(); });
  }
  tile.store_to(sums[0], kPanel);
}

template <int R = kMostStreamingRows>
void stream_compact_rows(Sums sums, const float* x, int stride, int rows, const BFloat* weights, int depth) {
  if (rows == R) {
    stream_compact<R, 0>(sums, x, stride, weights, depth);
    if constexpr (Tile<R>::kStrips < kStripsPerPanel) stream_compact<R, 1>(sums, x, stride, weights, depth);
  } else if constexpr (R > 1) {
    stream_compact_rows<R - 1>(sums, x, stride, rows, weights, depth);
  }
}

// One of a few tiles that each expand the panel anew. The units that do it are idle while the tile multiplies.
template <int R = kMostStreamingRows>
NEVER_INLINE void stream_again(Sums sums, const float* x, int64_t stride, int rows, const BFloat* weights, int depth,
                               Lookahead& kept) {
  if constexpr (R > kMostStreamingRows / 2) {
    if (rows < R) return stream_again<R - 1>(sums, x, stride, rows, weights, depth, kept);
  }
  Lookahead ahead = kept;
  Tile<R> tile{0};
  const auto add = [&](int64_t k, int strip, Bits pairs)
                       INLINED { tile.add_strip(x + k, stride, strip, low_weights(pairs), high_weights(pairs)); };
  CompactPanel(weights).expand(depth, add, [&](const char*) INLINED { ahead.fetch(), ahead.fetch(); });
  tile.store_to(sums[0], kPanel);
  kept = ahead;
}

// More rows share a stretch of expanded weights, in the L1 cache.
void multiply_compact(Sums sums, const float* x, int stride, int rows, const Matrix& matrix, int index) {
  const int inputs = matrix.inputs;
  const BFloat* weights = matrix.panel<BFloat>(index);
  if (rows <= kMostStreamingRows) return stream_compact_rows(sums, x, stride, rows, weights, inputs);
  const uintptr_t next_panel = reinterpret_cast<uintptr_t>(weights + inputs * kPanel);
  const int size = reinterpret_cast<const CompactHeader*>(weights)->size;
  if constexpr (kStripsPerPanel == 1) {
    if (const int tiles = ceil_div(rows, kMostStreamingRows); tiles <= kMostStreamingTiles) {
      Lookahead ahead{next_panel, ceil_div(size, 2 * tiles * inputs / kStepDepth)};
      for (int tile = 0; tile < tiles; tile++) {
        const int first = rows * tile / tiles, count = rows * (tile + 1) / tiles - first;
        stream_again(sums + first, x + int64_t{first} * stride, stride, count, weights, inputs, ahead);
      }
      return;
    }
  }
  constexpr int kMostStretch = 768;
  alignas(64) BFloat plain[kMostStretch * kPanel];
  const int stretch = rows > 32 ? kMostStretch : 192;
  Lookahead ahead{next_panel, ceil_div(size, passes_for(rows) * inputs)};
  CompactPanel panel(weights);
  for (int start = 0; start < inputs; start += stretch) {
    const int depth = std::min(stretch, inputs - start);
    panel.expand_into(plain, depth);
    add_expanded(sums, x + start, stride, rows, plain, depth, start > 0, ahead);
  }
}

void finish_apart(float* out, const float* sums, int width, const float* bias, int index) {
  const int first = index * kHalfPanel, count = std::min(kHalfPanel, width - first);
  for (int at = first; at < 2 * width; at += width, sums += kHalfPanel) {
    if (count == kHalfPanel && !bias) {
      std::memcpy(out + at, sums, sizeof(float) * kHalfPanel);
    } else {
      for (int i = 0; i < count; i++) out[at + i] = bias ? sums[i] + bias[at + i] : sums[i];
    }
  }
}

void finish(float* out, const float* sums, int width, int gated, const Gating& gating, const float* bias, int index) {
  if (gated == kSeparateGates) return finish_apart(out, sums, width / 2, bias, index);
  const int low_start = index * (gated ? kHalfPanel : kPanel), high_start = low_start + (gated ? 0 : kHalfPanel);
  for (int at = 0; at < kHalfPanel; at += kLanes) {
    Vec low = load(sums + at), high = load(sums + kHalfPanel + at);
    const int low_at = low_start + at, high_at = high_start + at;
    if (bias && low_at < width) low += load_up_to(bias + low_at, width - low_at);
    if (bias && high_at < width) high += load_up_to(bias + gated * width + high_at, width - high_at);
    if (gated) {
      store(out + low_at, gating(low, high));
    } else {
      store(out + low_at, low);
      store(out + high_at, high);
    }
  }
}

// Into `count` times `rows` rows of sums. Only a single row has several panels.
void multiply(Sums sums, const float* x, int stride, int rows, const Matrix& matrix, int first, int count) {
  if (matrix.type == kFloat8) return multiply_float8(sums, x, stride, rows, matrix, first, count);
  if (count > 1 && multiply_side_by_side(sums, x, matrix, first, count)) return;
  constexpr decltype(&multiply_compact) kByType[] = {multiply_plain<float>, multiply_plain<Half>,
                                                     multiply_plain<BFloat>};
  for (int index = first; index < first + count; index++, sums += rows) {
    (matrix.is_compact(index) ? multiply_compact : kByType[matrix.type])(sums, x, stride, rows, matrix, index);
  }
}

void multiply(Sums sums, const RoundedRows& x, int rows, const Matrix& matrix, int first, int count) {
  if constexpr (kHasBFloatDot) {
    if (!matrix.is_packed()) return multiply_bfloats(sums, x.values, rows, matrix, first, count);
  }
  multiply_integers(sums, x, rows, matrix, first, count);
}

struct Block {
  int expert, place, first_row, rows;
};

// To integers or to bfloat16, as the matrix takes them. The result holds until this thread's next call.
RoundedRows round_blocks(ThreadPool& pool, const Rows& x, const Matrix& matrix, const std::vector<Block>& blocks) {
  constexpr int kFloatsWorthSharing = 32768;
  static thread_local std::vector<int16_t> values;
  static thread_local std::vector<BlockScale> scales;
  static thread_local std::vector<std::pair<int, int>> kept;
  std::vector<std::pair<int, int>>& tiles = kept;
  tiles.clear();
  for (const Block& own : blocks) {
    for_rounded_tiles(own.rows, [&](int row, int count) { tiles.push_back({own.first_row + row, count}); });
  }
  const int block = RoundedRows::block_of(matrix);
  static_assert(!kHasBFloatDot || (kBFloatTileRows == kQuantizedTileRows && !kMayUnpackOnce));
  const size_t size = size_t{1} * (blocks.back().first_row + blocks.back().rows) * matrix.inputs;
  const RoundedRows rounded{at_least(values, size), at_least(scales, size / block), matrix.inputs, block};
  pool.for_each(tiles.size(), size < kFloatsWorthSharing ? tiles.size() : 1, [&](int index) {
    const auto [row, count] = tiles[index];
    if constexpr (kHasBFloatDot) {
      if (!matrix.is_packed())
        return round_to_bfloats(rounded.from(row).values, x.row(row), x.stride, count, matrix.inputs);
    }
    round_tile(rounded.from(row), x.row(row), x.stride, count, matrix.type);
  });
  return rounded;
}

}  // namespace

void linear(ThreadPool& pool, const Rows& out, const Rows& x, const Matrix& matrix, const float* bias,
            const Routes* routes, const Gating& gating, int bias_stride) {
  static thread_local std::vector<Block> kept;
  std::vector<Block>& blocks = kept;  // The pool's threads must see this thread's.
  blocks.clear();
  const int fitting = std::clamp(kRowBlockBytes / int{sizeof(float)} / matrix.inputs, 48, kMostRows);
  for (int expert = 0; expert < (routes ? routes->experts : 1); expert++) {
    const int place = routes ? matrix.place_of(expert) : 0;
    const int first = routes ? routes->starts[expert] : 0, end = routes ? routes->starts[expert + 1] : x.size();
    if (place < 0 || first == end) continue;
    const int step = round_up(ceil_div(end - first, ceil_div(end - first, fitting)), kTileRows);
    for (int row = first; row < end; row += step) blocks.push_back({expert, place, row, std::min(step, end - row)});
  }
  if (blocks.empty()) return;
  const bool is_rounded = takes_bfloats(matrix) || (matrix.is_packed() && matrix.type != kFloat8);
  const RoundedRows rounded = is_rounded ? round_blocks(pool, x, matrix, blocks) : RoundedRows{};
  const int panels = ceil_div(matrix.outputs, kPanel);
  const bool lone_rows = std::all_of(blocks.begin(), blocks.end(), [](Block block) { return block.rows == 1; });
  const int together = !lone_rows ? 1 : matrix.is_packed() ? kQuantizedSideBySide : kMostSideBySide;
  const int parts = std::min(panels, round_up(ceil_div(panels, together), pool.size()));  // As many for each thread.
  pool.for_each(static_cast<int>(blocks.size()) * parts, [&](int task) {
    const auto [expert, place, first_row, rows] = blocks[task / parts];
    const int64_t part = task % parts;
    const int first = part * panels / parts, count = (part + 1) * panels / parts - first;
    const float* own_bias = bias ? bias + int64_t{expert} * bias_stride : nullptr;
    alignas(64) float sums[kMostRows][kPanel];
    is_rounded ? multiply(sums, rounded.from(first_row), rows, matrix.at(place), first, count)
               : multiply(sums, x.row(first_row), x.stride, rows, matrix.at(place), first, count);
    for (int own = 0; own < count; own++) {
      for (int row = 0; row < rows; row++) {
        finish(out.row(first_row + row), sums[own * rows + row], out.width, matrix.gated, gating, own_bias,
               first + own);
      }
    }
  });
}

// Heads lie side by side, so nothing may be written past a head's last output.
void per_head_linear(ThreadPool& pool, const Rows& out, const Rows& x, const Matrix& stack) {
  const int heads = stack.experts, panels = ceil_div(stack.outputs, kPanel);
  pool.for_each(heads * ceil_div(x.size(), kMostRows), [&](int task) {
    const int head = task % heads, first_row = task / heads * kMostRows,
              rows = std::min(kMostRows, x.size() - first_row);
    const int together = rows == 1 ? kMostSideBySide : 1;
    alignas(64) float sums[kMostRows][kPanel];
    for (int first = 0; first < panels; first += together) {
      const int count = std::min(together, panels - first);
      multiply(sums, x.row(first_row) + head * (x.width / heads), x.stride, rows, stack.at(head), first, count);
      for (int row = 0; row < rows; row++) {
        float* target = out.row(first_row + row) + head * (out.width / heads) + first * kPanel;
        std::memcpy(target, sums + row, sizeof(float) * std::min(count * kPanel, stack.outputs - first * kPanel));
      }
    }
  });
}

}  // namespace tokenyard
