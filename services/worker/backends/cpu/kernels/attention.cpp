// Paged causal attention: out[tokens, heads * value_size], from the queries in qkv and the keys and values in the
// cache.
//
// Positions are cut into segments at multiples of kSegment. For one query and one segment, a score sums its
// dimensions in order, the weights are summed in one chain for each lane, and the values in order of position.
// Segments are then merged from first to last. A position that the query cannot see adds an exact zero, so prefill
// and decode, any chunking and any number of threads give the same bits.
#include <cmath>

#include "segment.h"
#include "tile.h"

namespace tokenyard {
namespace {

constexpr int kScoreStride = kSegment + kLanes;
constexpr int kGroupRows = 48;  // Queries that share one pass over a segment.
static_assert(kBlockSize == kHalfPanel, "two blocks of keys make one panel");

// Consecutive tokens of one sequence, with the query heads of one KV head. Its rows go by token, then by head.
struct Group {
  int first_token, tokens, kv_head, heads;
  int rows() const { return tokens * heads; }
};

struct Task {
  Group group;
  int first_segment, end_segment;
  int64_t parked;  // Where its partial result waits for the other segments' tasks, or -1 if it has all of them.
};

// The positions that a tile sees, counted from its segment's first.
struct Span {
  int begin, end;
  int pace;  // How many bytes of the next segment to fetch for each step of depth.
};

// Draws one KV head's blocks into the cache, a little at a time. They lie too far apart for the processor to guess.
class BlockFetcher {
 public:
  BlockFetcher(const void* block_zero, int64_t stride, int size, const int* blocks, int count)
      : block_zero_(reinterpret_cast<uintptr_t>(block_zero)),
        stride_(stride),
        size_(size),
        next_(blocks),
        end_(blocks + count) {}

  // For a tile that goes `depth` deep, at `pace` bytes each.
  ALWAYS_INLINE Lookahead take(int depth, int pace) {
    if (next_ == end_) return {reinterpret_cast<uintptr_t>(this), 0};
    const Lookahead ahead{block_zero_ + *next_ * stride_ + done_, pace};
    if ((done_ += depth * pace) >= size_) next_++, done_ = 0;
    return ahead;
  }

  void fetch_rest() {
    for (; next_ != end_; next_++, done_ = 0) {
      for (int at = done_; at < size_; at += kLine) prefetch(block_zero_ + *next_ * stride_ + at);
    }
  }

 private:
  uintptr_t block_zero_;
  int64_t stride_;
  int size_, done_ = 0;
  const int *next_, *end_;
};

template <class Cached>
class Attender {
  using T = typename Segment<Cached>::Element;

 public:
  Attender(const Rows& out, const Rows& qkv, const Attention& attention, const Batch& batch)
      : out_(out), qkv_(qkv), attention_(attention), batch_(batch) {}

  void run(ThreadPool& pool) const {
    thread_local std::vector<Task> task_buffer;
    thread_local std::vector<float> parking_buffer;
    std::vector<Task>& tasks = task_buffer;
    const int64_t parked_floats = plan(pool.size(), tasks);
    float* parking = at_least(parking_buffer, parked_floats);
    pool.for_each(tasks.size(), [&](int index) {
      run_task(tasks[index], index + 1 < static_cast<int>(tasks.size()) ? &tasks[index + 1] : nullptr, parking);
    });
    if (parked_floats == 0) return;
    const int together = ceil_div(tasks.size(), ceil_div(parked_floats, 1 << 15));
    pool.for_each(tasks.size(), together, [&](int index) { merge_parked(tasks[index], parking); });
  }

 private:
  // A partial result is a row of weighted values, then the largest score, then the sum of the weights.
  int partial_stride() const { return value_size_ + kLanes; }
  int first_visible(int position) const {
    const int window = attention_.window;  // -1 hides only the first position, and not from itself.
    return window > 0 ? std::max(0, position - window + 1) : std::min(position, -window);
  }
  int position_of(const Group& group, int row) const { return batch_.positions[group.first_token + row / group.heads]; }
  // It never falls from one row to the next.
  int last_visible(const Group& group, int row) const {
    const int token = group.first_token + row / group.heads;
    return batch_.positions[token] + (attention_.sees_whole_images ? batch_.image_rows[token].ahead : 0);
  }
  int first_segment(const Group& group) const { return first_visible(position_of(group, 0)) / kSegment; }
  int end_segment(const Group& group) const { return last_visible(group, group.rows() - 1) / kSegment + 1; }

  int head_of(const Group& group, int row) const { return attention_.head_starts[group.kv_head] + row % group.heads; }
  float* row_of(const Rows& rows, const Group& group, int row, int size) const {
    return rows.row(group.first_token + row / group.heads) + head_of(group, row) * size;
  }

  // Which of a sequence's blocks a group sees in a segment, from the first up to the second.
  std::pair<int, int> seen_blocks(const Group& group, int segment) const {
    const int first = std::max(segment * kSegment, first_visible(position_of(group, 0)));
    const int last = std::min((segment + 1) * kSegment - 1, last_visible(group, group.rows() - 1));
    return {first / kBlockSize, last / kBlockSize + 1};
  }

  // Lists the tasks, and returns how many floats they park. With too few groups to keep the threads busy, each of a
  // decoding token's segments is its own task.
  int64_t plan(int threads, std::vector<Task>& tasks) const {
    const bool split = threads > 1 && batch_.sequences * attention_.kv_heads < 4 * threads;
    int64_t parked = 0;
    tasks.clear();
    for (int sequence = 0; sequence < batch_.sequences; sequence++) {
      const int end = batch_.sequence_starts[sequence + 1];
      for (int kv_head = 0; kv_head < attention_.kv_heads; kv_head++) {
        const int heads = attention_.head_starts[kv_head + 1] - attention_.head_starts[kv_head];
        const int step = std::max(1, kGroupRows / heads);
        for (int token = batch_.sequence_starts[sequence]; token < end; token += step) {
          const Group group{token, std::min(step, end - token), kv_head, heads};
          const int first = first_segment(group), last = end_segment(group);
          if (!split || group.tokens > 1 || last - first == 1) {
            tasks.push_back({group, first, last, -1});
            continue;
          }
          for (int segment = first; segment < last; segment++, parked += heads * partial_stride()) {
            tasks.push_back({group, segment, segment + 1, parked});
          }
        }
      }
    }
    return parked;
  }

  // For the blocks of a segment that a task sees, or for none.
  BlockFetcher fetcher(const Task* task, int segment) const {
    if (!task) return {nullptr, 0, 0, nullptr, 0};
    const Group& group = task->group;
    const auto [first, end] = seen_blocks(group, segment);
    return {attention_.keys<Cached>(0, group.kv_head), attention_.block_stride * int64_t{sizeof(Cached)},
            attention_.head_elements() * int{sizeof(Cached)}, attention_.blocks(batch_, group.first_token) + first,
            end - first};
  }

  // While it computes a segment, it fetches the next: its own, or the first of the task that is `likely` to follow.
  void run_task(const Task& task, const Task* likely, float* parking) const {
    thread_local const Task* foreseen = nullptr;
    if (std::exchange(foreseen, likely) != &task) fetcher(&task, task.first_segment).fetch_rest();
    thread_local std::vector<float> buffer;
    const Group& group = task.group;
    const int rows = group.rows(), stride = partial_stride(), size = attention_.head_size;
    float* scores = at_least(buffer, kTileRows * kScoreStride + rows * query_stride_ + (rows + kTileRows) * stride);
    float *queries = scores + kTileRows * kScoreStride, *totals = queries + rows * query_stride_,
          *part = totals + rows * stride;
    const float scale = attention_.scale * attention_.key_scale(group.kv_head) * Segment<Cached>::kScale;
    for (int row = 0; row < rows; row++) {
      const float* query = row_of(qkv_, group, row, size);
      for (int d = 0; d < size; d++) queries[row * query_stride_ + d] = query[d] * scale;
      totals[row * stride + value_size_ + 1] = 0;
    }
    for (int segment = task.first_segment; segment < task.end_segment; segment++) {
      BlockFetcher next = segment + 1 < task.end_segment ? fetcher(&task, segment + 1)
                                                         : fetcher(likely, likely ? likely->first_segment : 0);
      const auto [first_block, end_block] = seen_blocks(group, segment);
      const Segment<Cached> cached(attention_, attention_.blocks(batch_, group.first_token), group.kv_head, first_block,
                                   end_block);
      for_row_tiles(rows, [&](int first, int count) {
        float* target = task.parked < 0 ? part : parking + task.parked + first * stride;
        if (!attend_segment(group, first, count, segment, cached, queries + first * query_stride_, scores, target,
                            next))
          return;
        for (int row = 0; row < count && task.parked < 0; row++)
          merge(totals + (first + row) * stride, part + row * stride);
      });
      next.fetch_rest();
    }
    for (int row = 0; row < rows && task.parked < 0; row++) finish(group, row, totals + row * stride);
  }

  // Writes a partial result for each of `count` rows. False means that none of them sees this segment.
  bool attend_segment(const Group& group, int first_row, int count, int segment, const Segment<Cached>& cached,
                      const float* queries, float* scores, float* parts, BlockFetcher& next) const {
    const int base = segment * kSegment, stride = partial_stride();
    const int begin = std::max(0, first_visible(position_of(group, first_row)) - base);
    const int end = std::min(kSegment, last_visible(group, first_row + count - 1) + 1 - base);
    if (begin >= end) return false;
    const int padded_begin = begin / kPanel * kPanel, padded_end = round_up(end, kPanel);
    const Span span{begin, end, ceil_div(kPanel * sizeof(Cached), passes_for(group.rows()))};
    score(scores, queries, count, cached, span, next);

    for (int row = 0; row < count; row++) {
      const int position = position_of(group, first_row + row);
      const int from = std::clamp(first_visible(position) - base, begin, end),
                to = std::clamp(last_visible(group, first_row + row) + 1 - base, from, end);
      float* own = scores + row * kScoreStride;
      std::fill(own + padded_begin, own + from, -kInfinity);
      std::fill(own + to, own + padded_end, -kInfinity);
      weigh(own + padded_begin, padded_end - padded_begin, from < to, parts + row * stride + value_size_);
    }

    add_values(parts, scores, count, cached, span, next);
    return true;
  }

  NEVER_INLINE void score(float* scores, const float* queries, int count, const Segment<Cached>& cached,
                          const Span& span, BlockFetcher& next) const {
    const int first_block = span.begin / kBlockSize, last_block = (span.end - 1) / kBlockSize,
              size = attention_.head_size, stride = query_stride_;
    const auto keys = [&](int block) { return cached.keys[std::clamp(block, first_block, last_block)]; };
    across_panel(count, [&](auto& zeroed) INLINED {
      for (int at = span.begin / kPanel * kPanel; at < span.end; at += kPanel) {
        Lookahead ahead = next.take(size, span.pace);
        auto tile = zeroed;
        tile.add(queries, stride, Panel<T, kBlockSize>{keys(at / kBlockSize), keys(at / kBlockSize + 1)}, size, ahead);
        tile.store_to(scores + at, kScoreStride);
      }
    });
  }

  NEVER_INLINE void add_values(float* parts, const float* weights, int count, const Segment<Cached>& cached,
                               const Span& span, BlockFetcher& next) const {
    for (int d = 0; d < value_size_; d += kPanel) {
      across_panel(count, [&](auto& tile) INLINED {
        for (int at = span.begin; at < span.end;) {
          const int offset = at % kBlockSize, depth = std::min(kBlockSize - offset, span.end - at);
          const T* values = cached.values[at / kBlockSize] + d * kBlockSize + offset * kPanel;
          Lookahead ahead = next.take(depth, span.pace);
          tile.add(weights + at, kScoreStride, Panel<T, kPanel>{values, values + kHalfPanel}, depth, ahead);
          at += depth;
        }
        tile.store_to(parts + d, partial_stride());
      });
    }
  }

  // Turns scores into weights, in place, and notes the largest score and the weights' sum.
  static void weigh(float* scores, int count, bool sees_any, float* summary) {
    Vec largest = splat(-kInfinity), sum{};
    for (int i = 0; i < count; i += kLanes) largest = max(largest, load(scores + i));
    const float top = sees_any ? max_lanes(largest) : 0;
    for (int i = 0; i < count; i += kLanes) {
      const Vec weights = exp(load(scores + i) - top);
      store(scores + i, weights);
      sum += weights;
    }
    summary[0] = top, summary[1] = sum_lanes(sum);
  }

  // A sum of weights is zero only in a result that covers no position.
  void merge(float* total, const float* part) const {
    const int top = value_size_, sum = value_size_ + 1;
    if (part[sum] == 0) return;
    if (total[sum] == 0) return void(std::copy_n(part, value_size_ + 2, total));
    const float largest = std::max(total[top], part[top]);
    const Vec scales = exp(Vec{total[top] - largest, part[top] - largest});
    for (int d = 0; d < value_size_; d += kLanes) {
      store(total + d, fma(load(part + d), splat(scales[1]), load(total + d) * scales[0]));
    }
    total[sum] = part[sum] * scales[1] + total[sum] * scales[0];
    total[top] = largest;
  }

  void finish(const Group& group, int row, const float* total) const {
    float sum = total[value_size_ + 1], *target = row_of(out_, group, row, attention_.value_size());
    if (attention_.sinks) sum += exp(splat(attention_.sinks[head_of(group, row)] - total[value_size_]))[0];
    const float scale = attention_.value_scale(group.kv_head) * Segment<Cached>::kScale / sum;
    for (int d = 0, size = attention_.value_size(); d < size; d++) target[d] = total[d] * scale;
  }

  // A split group's first task merges them all.
  void merge_parked(const Task& task, float* parking) const {
    const Group& group = task.group;
    if (task.parked < 0 || task.first_segment != first_segment(group)) return;
    for (int row = 0; row < group.heads; row++) {
      float* total = parking + task.parked + row * partial_stride();
      for (int later = 1; later < end_segment(group) - task.first_segment; later++) {
        merge(total, total + later * group.heads * partial_stride());
      }
      finish(group, row, total);
    }
  }

  const Rows &out_, &qkv_;
  const Attention& attention_;
  const Batch& batch_;
  const int value_size_ = attention_.padded_value_size(),
            query_stride_ = round_up(attention_.head_size, kPanel) + kLanes;
};

}  // namespace

void attend(ThreadPool& pool, const Rows& out, const Rows& qkv, const Attention& attention, const Batch& batch) {
  with_cache_type(attention, [&](auto cached) { Attender<decltype(cached)>(out, qkv, attention, batch).run(pool); });
}

}  // namespace tokenyard
