// Chooses a token from each row of logits[sampled, width], or scores the next one where the prompt goes on.
// reference/sampling.py is the definition.
//
// A block takes a row. Thread t has the tokens t, t + threads, and so on, and sums go through one fixed tree; the only
// atomics count whole numbers. So the result depends on the block's size, which `width` sets, and on nothing else.
// Nothing is sorted: top-k finds its cut a byte at a time, and top-p runs the race again without a winner that falls
// outside it.
#include "common.cuh"

using namespace tokenyard;

namespace {

using Ranked = unsigned long long;  // A value and its token. The larger has the higher value, or else the lower token.
constexpr Ranked kNotFinite = ~0ull;
constexpr int kBins = 256;

// Unsigned numbers in the same order as the floats that they stand for. Adding 0 joins the two zeros.
DEVICE unsigned ordered(float x) {
  const unsigned bits = __float_as_uint(x + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float from_ordered(unsigned key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }
DEVICE Ranked ranked(float value, int token) { return Ranked(ordered(value)) << 32 | ~static_cast<unsigned>(token); }
DEVICE float value_of(Ranked entry) { return from_ordered(static_cast<unsigned>(entry >> 32)); }
DEVICE int token_of(Ranked entry) { return static_cast<int>(~static_cast<unsigned>(entry)); }

// This thread's best of those that rank below `limit`.
DEVICE Ranked own_best(const float* values, int count, Ranked limit = kNotFinite) {
  Ranked best = 0;
  UNROLL_8 for (int token = thread(); token < count; token += threads()) {
    const Ranked entry = ranked(values[token], token);
    if (entry > best && entry < limit) best = entry;
  }
  return best;
}

// The best of the first `count` logits, or kNotFinite if any of the row is not finite.
DEVICE Ranked checked_best(const float* logits, int count, int width) {
  float best = minus_infinity(), poison = 0;
  int at = 0;
  UNROLL_8 for (int token = thread(); token < width; token += threads()) {
    const float logit = logits[token];
    poison = fmaf(logit, 0.f, poison);
    if (logit > best && token < count) best = logit, at = token;
  }
  return reduce_block(poison == 0 ? ranked(best, at) : kNotFinite, Max());
}

// scores = the logits with biases, penalties and the mask. Until a token's score is written, its place holds a mark:
// 1 if the prompt has the token, plus 2 for each time that the answer does.
DEVICE void adjust(float* scores, const float* logits, const SlotTable& table, int slot, int position) {
  const Slot& settings = table.settings(slot);
  int* const marks = reinterpret_cast<int*>(scores);
  float* const biased = reinterpret_cast<float*>(shared_memory() + kReduceBytes);
  const int* const mask = table.mask(slot, static_cast<int>(blockIdx.x));
  const auto score = [&](int token, float logit) {
    if (const int mark = marks[token]) logit = penalize(logit, mark / 2, settings);
    return mask && !(mask[token / 32] >> token % 32 & 1) ? minus_infinity() : logit;
  };

  for (int token = thread(); token < settings.vocab_size; token += threads()) marks[token] = 0;
  __syncthreads();
  for (int i = thread(), end = has_penalties(settings) ? position : 0; i < end; i += threads()) {
    const int token = table.tokens(slot)[i];
    if (token >= settings.vocab_size) continue;
    i < settings.prompt_length ? atomicOr(marks + token, 1) : atomicAdd(marks + token, 2);
  }
  __syncthreads();
  for (int i = thread(); i < settings.biases; i += threads()) {
    biased[i] = score(settings.bias_ids[i], logits[settings.bias_ids[i]] + settings.bias_values[i]);
  }
  __syncthreads();
  for (int token = thread(); token < settings.vocab_size; token += threads()) {
    marks[token] = static_cast<int>(__float_as_uint(score(token, logits[token])));
  }
  __syncthreads();
  for (int i = thread(); i < settings.biases; i += threads()) scores[settings.bias_ids[i]] = biased[i];
  __syncthreads();
}

DEVICE float kth_largest(const float* scores, int count, int k) {
  // With k threads or more, the cut is no lower than the worst of their bests. Few scores pass that.
  const unsigned own = static_cast<unsigned>(own_best(scores, count) >> 32);
  const unsigned bound = k <= threads() ? ~reduce_block(~own, Max()) : 0;
  int* const bins = reinterpret_cast<int*>(shared_memory() + kReduceBytes);
  unsigned cut = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    for (int bin = thread(); bin < kBins; bin += threads()) bins[bin] = 0;
    __syncthreads();
    UNROLL_8 for (int token = thread(); token < count; token += threads()) {
      const unsigned key = ordered(scores[token]);
      if (key >= bound && (key ^ cut) >> shift < kBins) atomicAdd(bins + (key >> shift) % kBins, 1);
    }
    __syncthreads();
    Ranked found = 0;  // The bin that holds the k-th, and its place there.
    for (int bin = thread(); bin < kBins; bin += threads()) {
      int place = k;
      for (int higher = bin + 1; higher < kBins; higher++) place -= bins[higher];
      if (place > 0 && place <= bins[bin]) found = Ranked(bin) << 32 | place;
    }
    found = reduce_block(found, Max());
    cut |= static_cast<unsigned>(found >> 32) << shift, k = static_cast<int>(found);
  }
  return from_ordered(cut);
}

class Race {
 public:
  DEVICE Race(const float* scores, float top, const Slot& settings)
      : scores_(scores),
        count_(settings.vocab_size),
        top_(top),
        sharpness_(kLog2E / settings.temperature),
        min_p_(settings.min_p) {}

  // The weight of all the tokens that score `lowest` or more.
  DEVICE float mass(float lowest) const {
    float sum = 0;
    UNROLL_8 for (int token = thread(); token < count_; token += threads()) sum += weight(token, lowest);
    return reduce_block(sum, Sum());
  }

  DEVICE int winner(float lowest, unsigned long long key) const {
    float best = 0;
    int at = 0;
    for (int token = thread(); token < count_; token += threads()) {
      const float own = weight(token, lowest);
      if (own == 0) continue;
      const float u = noise(key, token);
      if (own <= best * u) continue;  // -log(1 - u) is above u, so it cannot win.
      const float speed = own / -log1pf(-u);
      if (speed > best) best = speed, at = token;
    }
    return token_of(reduce_block(ranked(best, at), Max()));
  }

 private:
  DEVICE float weight(int token, float lowest) const {  // The likeliest weighs 1.
    const float score = scores_[token], weight = fast_exp2((score - top_) * sharpness_);
    return score < lowest || weight < min_p_ ? 0.f : weight;
  }

  const float* scores_;
  int count_;
  float top_, sharpness_, min_p_;
};

DEVICE int draw(const float* scores, float top, const Slot& settings, int position) {
  const Race race(scores, top, settings);
  float lowest = settings.top_k ? kth_largest(scores, settings.vocab_size, settings.top_k) : minus_infinity();
  const float needed = settings.top_p < 1 ? fmaxf(1.f, settings.top_p * race.mass(lowest)) : 0.f;
  while (true) {
    const int token = race.winner(lowest, noise_key(settings.seed, position));
    if (needed == 0) return token;
    // Top-p keeps a token unless those above it weigh enough without it. If they do, it keeps only some of them.
    lowest = from_ordered(ordered(scores[token]) + 1);
    if (race.mass(lowest) < needed) return token;
  }
}

DEVICE int rank_of(const float* logits, int count, int token) {
  const float own = logits[token];
  float higher = 0;  // Whole numbers this small are exact.
  UNROLL_8 for (int i = thread(); i < count; i += threads()) higher += logits[i] > own ? 1.f : 0.f;
  return 1 + static_cast<int>(reduce_block(higher, Sum()));
}

DEVICE void write_logprobs(SampleResult& result, const float* logits, int width, int token, int count, int wanted) {
  const float top = value_of(reduce_block(own_best(logits, width), Max()));
  float sum = 0;
  UNROLL_8 for (int i = thread(); i < width; i += threads()) sum += fast_exp2((logits[i] - top) * kLog2E);
  const float log_sum = logf(reduce_block(sum, Sum()));
  if (thread() == 0) result.logprob = logits[token] - top - log_sum;

  Ranked own = wanted ? own_best(logits, count) : 0;
  for (int place = 0; place < wanted; place++) {
    if (reduce_block(own, Max()) != own) continue;
    result.likeliest()[place] = {token_of(own), value_of(own) - top - log_sum};
    own = own_best(logits, count, own);
  }
}

}  // namespace

// `results` is a zeroed SampleResult for each row, and `scratch` is as large as `logits`.
extern "C" __global__ void __launch_bounds__(1024, 1)
    sample(int* results, float* scratch, const float* logits, SlotTable table, const int* slots, const int* positions,
           const int* sampled_rows, int width) {
  const int fed = sampled_rows[blockIdx.x], slot = slots[fed], position = positions[fed] + 1;
  const Slot& settings = table.settings(slot);
  SampleResult& result = table.result(results, static_cast<int>(blockIdx.x));
  logits += Index(blockIdx.x) * width, scratch += Index(blockIdx.x) * width;

  Ranked best = checked_best(logits, settings.vocab_size, width);
  if (position < settings.prompt_length) {
    const int token = table.tokens(slot)[position];
    const int rank = best == kNotFinite ? 0 : rank_of(logits, settings.vocab_size, token);
    if (thread() == 0) result.token = token, result.rank = rank;
    if (rank) write_logprobs(result, logits, width, token, settings.vocab_size, settings.prompt_logprobs);
    return;
  }
  if (best == kNotFinite) {
    if (thread() == 0) result.token = kFailedToken;
    return;
  }
  const float* scores = logits;
  if (settings.biases || settings.masked || has_penalties(settings)) {
    adjust(scratch, logits, table, slot, position);
    scores = scratch, best = reduce_block(own_best(scores, settings.vocab_size), Max());
  }
  const int token = settings.temperature == 0 ? token_of(best) : draw(scores, value_of(best), settings, position);
  if (thread() == 0) result.token = token;
  if (settings.logprobs >= 0) write_logprobs(result, logits, width, token, settings.vocab_size, settings.logprobs);
}

// A launch of its own: until every row is sampled, a sequence's later rows read its draft from these places.
extern "C" __global__ void append_tokens(SlotTable table, int* results, const int* slots, const int* positions,
                                         const int* sampled_rows, int rows) {
  const int row = static_cast<int>(blockIdx.x) * threads() + thread();
  if (row >= rows) return;
  const int fed = sampled_rows[row], token = table.result(results, row).token;
  table.tokens(slots[fed])[positions[fed] + 1] = max(token, 0);
}
