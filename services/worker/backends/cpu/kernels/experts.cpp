// Choosing experts, bringing rows to them, and adding up what they give. A token's sum goes from its best to its last.
#include "ops.h"

namespace tokenyard {
namespace {

constexpr int kPairsPerTask = 8;

// Takes the experts of all but the best groups out of the running. Of equal groups, the first wins.
void keep_best_groups(const Routes& routes, float* keys) {
  static thread_local std::vector<float> buffer;
  const int size = routes.experts / routes.groups;
  float* sums = at_least(buffer, routes.groups);
  for (int group = 0; group < routes.groups; group++) {
    float best = -kInfinity, second = -kInfinity;
    for (const float* key = keys + group * size; key < keys + (group + 1) * size; key++) {
      second = std::max(second, std::min(best, *key)), best = std::max(best, *key);
    }
    sums[group] = best + second;
  }
  for (int group = 0; group < routes.groups; group++) {
    int better = 0;
    for (int other = 0; other < routes.groups; other++)
      better += other < group ? sums[other] >= sums[group] : sums[other] > sums[group];
    if (better >= routes.chosen_groups) std::fill_n(keys + group * size, size, -kInfinity);
  }
}

// Fills the token's weights, and its rows with the experts for now.
void choose(const Routes& routes, int token, const float* logits, const float* bias, const float* scales) {
  static thread_local std::vector<float> buffer;
  const int count = routes.experts, room = round_up(count, kLanes);
  float *scores = at_least(buffer, 2 * room), *keys = scores + room;
  const float top = *std::max_element(logits, logits + count);
  Vec all{};
  for (int at = 0; at < count; at += kLanes) {
    const Vec own = load_up_to(logits + at, count - at, -kInfinity);
    const Vec score = routes.sigmoid ? 1.f / (1.f + exp(-own)) : exp(own - top);
    store(scores + at, score), all += score;
    store(keys + at, (routes.sigmoid ? score : own) + (bias ? load_up_to(bias + at, count - at) : Vec{}));
  }
  if (routes.groups > 1) keep_best_groups(routes, keys);
  int32_t* experts = routes.rows + token * routes.chosen;
  float *weights = routes.weights + token * routes.chosen, total = 0;
  for (int i = 0; i < routes.chosen; i++) {
    experts[i] = std::max_element(keys, keys + count) - keys;
    keys[experts[i]] = -kInfinity;
    total += weights[i] = scores[experts[i]];
  }
  if (!routes.renormalizes) total = routes.sigmoid ? 1 : sum_lanes(all);
  for (int i = 0; i < routes.chosen; i++)
    weights[i] = weights[i] / total * routes.scale * (scales ? scales[experts[i]] : 1);
}

}  // namespace

void route(const Routes& routes, const Rows& logits, const float* bias, const float* scales) {
  const int pairs = logits.size() * routes.chosen;
  for (int token = 0; token < logits.size(); token++) choose(routes, token, logits.row(token), bias, scales);
  // A counting sort. Each expert's entry goes down from its end to its start.
  std::fill_n(routes.starts, routes.experts + 1, 0);
  for (int32_t* expert = routes.rows; expert < routes.rows + pairs; expert++) {
    *expert >= routes.first_held && *expert < routes.end_held ? routes.starts[*expert]++ : *expert = -1;
  }
  for (int expert = 0; expert < routes.experts; expert++) routes.starts[expert + 1] += routes.starts[expert];
  for (int pair = pairs - 1; pair >= 0; pair--) {
    int32_t& row = routes.rows[pair];
    if (row >= 0) routes.tokens[row = --routes.starts[row]] = pair / routes.chosen;
  }
}

void arrange(ThreadPool& pool, const Rows& out, const Rows& x, const Matrix& matrix, const Routes* routes,
             bool by_token) {
  pool.for_each(routes ? routes->starts[routes->experts] : x.size(), kPairsPerTask, [&](int row) {
    const int32_t* starts = routes ? routes->starts : nullptr;
    const int place =
        routes ? matrix.place_of(std::upper_bound(starts, starts + routes->experts, row) - starts - 1) : 0;
    if (place < 0) return;
    const float* source = x.row(by_token ? routes->tokens[row] : row);
    if (!matrix.orders) return static_cast<void>(std::copy_n(source, out.width, out.row(row)));
    const int32_t* order = matrix.orders + int64_t{place} * out.width;
    for (int k = 0; k < out.width; k++) out.row(row)[k] = order[k] < 0 ? 0 : source[order[k]];
  });
}

void combine(ThreadPool& pool, const Rows& out, const Rows& x, const Routes& routes, const Rows& shared) {
  pool.for_each(out.size(), kPairsPerTask, [&](int token) {
    for (int at = 0; at < out.width; at += kLanes) {
      Vec sum = shared.data ? load(shared.row(token) + at) : Vec{};
      for (int pair = token * routes.chosen; pair < (token + 1) * routes.chosen; pair++) {
        if (routes.rows[pair] >= 0) sum = fma(splat(routes.weights[pair]), load(x.row(routes.rows[pair]) + at), sum);
      }
      store(out.row(token) + at, sum);
    }
  });
}

}  // namespace tokenyard
