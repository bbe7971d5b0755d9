// Attention's running softmax, and the order in which its pieces are added. Scores are in powers of 2.
//
// A row meets its keys in tiles of kKeys. Its softmax starts afresh at each multiple of SEGMENT. A span's segments are
// folded together from first to last, and so are the spans, which end at multiples of SPAN. All these borders are fixed
// positions, and what a row cannot see changes no bit of it. So a row's result is the same among any neighbours, and
// whether one block walks all its keys, or several take a segment or a span each and their parts are merged.
#pragma once

#include "common.cuh"

namespace tokenyard {

constexpr int kKeys = 64;
// Wider values would not fit in registers. They are cut in bands, and each band computes the scores for itself.
constexpr int kBands = (VALUE_SIZE + 127) / 128, kValues = VALUE_SIZE / kBands;
constexpr int kPartWidth = kValues + 4;  // A row's sums, then their peak and their weight, and two spare floats.
constexpr float kNoPeak = -1e30f;        // Finite, so that the difference of two is 0.
static_assert(kValues * kBands == VALUE_SIZE && kValues % 16 == 0 && SEGMENT % kKeys == 0 && SPAN % SEGMENT == 0);

// A window of -1 hides only the first position, and not from itself.
DEVICE int first_visible(int position, int window) {
  return window > 0 ? max(0, position + 1 - window) : min(position, -window);
}

// The factors that bring a total and a new part to a common peak, which becomes the total's.
struct Fold {
  float of_total, of_part;

  DEVICE Fold(float& peak, float part_peak) {
    const float common = fmaxf(peak, part_peak);
    of_total = fast_exp2(peak - common), of_part = fast_exp2(part_peak - common), peak = common;
  }
  DEVICE float operator()(float total, float part) const { return fmaf(part, of_part, total * of_total); }
};

// What a head's result gets at the very end: its sink's share of the weight, and the scale of its cached values.
struct Ending {
  float sink, value_scale;

  DEVICE float factor(float peak, float weight) const {
    return __fdividef(value_scale, weight + fast_exp2(sink - peak));
  }
};

// For a warp's 16 rows, of which a lane holds parts of two, as an mma lays them out.
struct Softmax {
  float peak[2], weight[2], sums[kValues / 8][4];

  DEVICE void reset() {
    UNROLL for (int r = 0; r < 2; r++) peak[r] = kNoPeak, weight[r] = 0;
    UNROLL for (int i = 0; i < kValues / 2; i++) sums[i / 4][i % 4] = 0;
  }

  // Turns a tile's unscaled scores into their weights. Until `close`, `weight` is of this lane's columns only.
  DEVICE void weigh(unsigned (&weights)[kKeys / 16][4], const float (&scores)[kKeys / 8][4], float scale) {
    UNROLL for (int r = 0; r < 2; r++) {
      float top = scores[0][2 * r];
      UNROLL for (int i = 1; i < kKeys / 4; i++) top = fmaxf(top, scores[i / 2][2 * r + i % 2]);
      top = fmaxf(peak[r], reduce_lanes<4>(top, Max()) * scale);
      const float shrink = fast_exp2(peak[r] - top);
      peak[r] = top, weight[r] *= shrink;
      UNROLL for (int i = 0; i < kValues / 4; i++) sums[i / 2][2 * r + i % 2] *= shrink;
      UNROLL for (int n = 0; n < kKeys / 8; n++) {
        const float first = fast_exp2(fmaf(scores[n][2 * r], scale, -top));
        const float second = fast_exp2(fmaf(scores[n][2 * r + 1], scale, -top));
        weight[r] += first + second, weights[n / 2][n % 2 * 2 + r] = pack(first, second);
      }
    }
  }

  DEVICE void close() { UNROLL for (int r = 0; r < 2; r++) weight[r] = reduce_lanes<4>(weight[r], Sum()); }

  DEVICE void fold(const Softmax& part) {
    UNROLL for (int r = 0; r < 2; r++) {
      const Fold folded(peak[r], part.peak[r]);
      weight[r] = folded(weight[r], part.weight[r]);
      UNROLL for (int i = 0; i < kValues / 4; i++) {
        sums[i / 2][2 * r + i % 2] = folded(sums[i / 2][2 * r + i % 2], part.sums[i / 2][2 * r + i % 2]);
      }
    }
  }

  DEVICE void store(int r, float* part) const {
    Floats2* const to = reinterpret_cast<Floats2*>(part);
    UNROLL for (int n = 0; n < kValues / 8; n++) to[4 * n + lane() % 4] = {{sums[n][2 * r], sums[n][2 * r + 1]}};
    if (lane() % 4 == 0) to[kValues / 2] = {{peak[r], weight[r]}};
  }

  DEVICE void load(int r, const float* part) {
    const Floats2* const from = reinterpret_cast<const Floats2*>(part);
    UNROLL for (int n = 0; n < kValues / 8; n++) {
      const Floats2 pair = from[4 * n + lane() % 4];
      sums[n][2 * r] = pair.at[0], sums[n][2 * r + 1] = pair.at[1];
    }
    peak[r] = part[kValues], weight[r] = part[kValues + 1];
  }

  DEVICE void write_result(int r, Element* out, const Ending& ending) const {
    const float inverse = ending.factor(peak[r], weight[r]);
    UNROLL for (int n = 0; n < kValues / 8; n++) {
      reinterpret_cast<unsigned*>(out)[4 * n + lane() % 4] =
          pack(sums[n][2 * r] * inverse, sums[n][2 * r + 1] * inverse);
    }
  }
};

// A part of one row, spread over kLanes lanes.
class RowPart {
 public:
  static constexpr int kLanes = 8;

  DEVICE void load(const float* part) {
    UNROLL for (int i = 0; i < kQuads; i++) sums_[i] = load4(part + min(column(i), kValues - 4));
    const Floats2 tail = *reinterpret_cast<const Floats2*>(part + kValues);
    peak_ = tail.at[0], weight_ = tail.at[1];
  }

  DEVICE void fold(const RowPart& part) {
    const Fold folded(peak_, part.peak_);
    weight_ = folded(weight_, part.weight_);
    UNROLL for (int i = 0; i < 4 * kQuads; i++) {
      sums_[i / 4].at[i % 4] = folded(sums_[i / 4].at[i % 4], part.sums_[i / 4].at[i % 4]);
    }
  }

  DEVICE void write_result(Element* out, const Ending& ending) const {
    const float inverse = ending.factor(peak_, weight_);
    UNROLL for (int i = 0; i < kQuads; i++) {
      Floats4 y = sums_[i];
      UNROLL for (int j = 0; j < 4; j++) y.at[j] *= inverse;
      if (column(i) < kValues) store4(out + column(i), y);
    }
  }

 private:
  static constexpr int kQuads = (kValues + 4 * kLanes - 1) / (4 * kLanes);
  static DEVICE int column(int quad) { return 4 * (quad * kLanes + lane() % kLanes); }

  float peak_ = kNoPeak, weight_ = 0;
  Floats4 sums_[kQuads] = {};
};

// Writes a row's result from its parts, which lie `stride` floats apart and have `part_keys` keys each.
DEVICE void merge_row(Element* out, const float* parts, Index stride, int part_keys, int position, int window,
                      const Ending& ending) {
  constexpr int kAtOnce = SPAN / SEGMENT;
  const int first = first_visible(position, window) / part_keys, last = position / part_keys;
  RowPart total;
  NO_UNROLL for (int start = first / kAtOnce * kAtOnce; start <= last; start += kAtOnce) {
    RowPart loaded[kAtOnce], span;
    UNROLL for (int i = 0; i < kAtOnce; i++) {
      if (start + i >= first && start + i <= last) loaded[i].load(parts + (start + i) * stride);
    }
    if (part_keys == SPAN) {
      UNROLL for (int i = 0; i < kAtOnce; i++) total.fold(loaded[i]);
    } else {
      UNROLL for (int i = 0; i < kAtOnce; i++) span.fold(loaded[i]);
      total.fold(span);
    }
  }
  total.write_result(out, ending);
}

}  // namespace tokenyard
