// Runs each CPU kernel on ragged shapes against plain loops in double precision, with every buffer exactly as large
// as its contract says. It needs no Python, so it also runs under the sanitizers and under an emulator.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "dot.h"
#include "ops.h"

using namespace tokenyard;

namespace {

std::mt19937 generator(1);
ThreadPool pool(3);
int checks = 0;

void require(bool holds, const char* what) {
  checks++;
  if (!holds) std::printf("failed: %s\n", what), std::_Exit(std::fflush(stdout) + 1);
}

bool near(double a, double b, double tolerance = 1e-4) { return std::abs(a - b) <= tolerance * (1 + std::abs(b)); }

// Multiples of 1/64 in [-1, 1], which every type holds exactly.
std::vector<float> randoms(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = (static_cast<int>(generator() % 129) - 64) / 64.f;
  return values;
}

struct OwnedRows : Rows {
  int32_t rows;
  std::vector<float> values;

  OwnedRows(int count, int columns) : rows(count), values(randoms(count * round_up(columns, kPanel))) {
    static_cast<Rows&>(*this) = {values.data(), &rows, columns, round_up(columns, kPanel)};
  }
};

struct OwnedBatch : Batch {
  static constexpr int kBlocks = sizeof(Slot) / 4 + 8, kTokens = kBlocks + 64, kWidth = kTokens + 1024;
  static constexpr int kResultWidth = (sizeof(SampleResult) + 3 * sizeof(TopLogprob)) / 4;
  std::vector<int> words = std::vector<int>(kWidth), zeros, counting;

  // One sequence, whose blocks lie in reverse order.
  OwnedBatch(int first, int count, int blocks) : zeros(count), counting(count), starts{0, count}, last{count - 1} {
    std::iota(counting.begin(), counting.end(), first);
    for (int block = 0; block < blocks; block++) words[kBlocks + block] = blocks - 1 - block;
    const SlotTable table{words.data(), kWidth, kBlocks, kTokens, kResultWidth};
    static_cast<Batch&>(*this) = {count, 1, 1, zeros.data(), counting.data(), starts, last, table};
  }
  int starts[2], last[1];
};

void check_linear(Type type, bool gated, int rows, int width, int inputs) {
  const int outputs = gated ? 2 * width : width;
  std::vector<float> weights = randoms(outputs * inputs), bias = randoms(outputs);
  for (float& weight : weights) weight = weight == 0 && generator() % 4 ? 0.5f : weight;  // Few are out of the window.
  std::vector<char> packed(round_up(outputs, kPanel) * inputs * (type == kFloat32 ? 4 : 2));
  Matrix matrix{packed.data(), outputs, inputs, type, gated};
  write_rows(pool, matrix, 0, outputs, weights.data(), kFloat32);
  if (type != kFloat32) {  // Rows that need no converting take a faster path, from wherever they start.
    std::vector<uint16_t> narrow(weights.size());
    for (size_t i = 0; i < weights.size(); i++) {
      Half lanes[kLanes];
      store(lanes, splat(weights[i]));
      narrow[i] = type == kFloat16 ? lanes[0].bits : bit_cast<uint32_t>(weights[i]) >> 16;
    }
    const auto converted = packed;
    const int cut = generator() % outputs;
    std::fill(packed.begin(), packed.end(), 0);
    write_rows(pool, matrix, cut, outputs - cut, narrow.data() + cut * inputs, type);
    write_rows(pool, matrix, 0, cut, narrow.data(), type);
    require(packed == converted, "rows as they are stored");
  }
  std::vector<uint8_t> compact(ceil_div(outputs, kPanel));
  matrix.compact = compact.data();
  for (int again = 0; again < 2; again++) write_rows(pool, matrix, 0, outputs, weights.data(), kFloat32);
  require(type != kBFloat16 || inputs != 400 || compact[0], "a panel is made compact");
  OwnedRows x(rows, inputs), out(rows, width), alone(1, width);
  for (float& value : x.values) value *= 1.1f;  // So that the order of the sums shows.
  linear(pool, out, x, matrix, bias.data());
  for (int row = 0; row < rows; row++) {
    linear(pool, alone, {x.row(row), &alone.rows, inputs, x.stride}, matrix, bias.data());
    const auto dot = [&](int n) {
      return std::inner_product(x.row(row), x.row(row) + inputs, &weights[n * inputs], 0.) + bias[n];
    };
    for (int n = 0; n < width; n++) {
      require(near(out.row(row)[n], gated ? dot(n) / (1 + std::exp(-dot(n))) * dot(width + n) : dot(n)), "linear");
      require(out.row(row)[n] == alone.row(0)[n], "a row alone equals the row in a batch");
    }
  }
  if (gated) return;
  OwnedBatch batch(0, 1, 0);
  batch.table.tokens(0)[0] = outputs - 1;
  embed(pool, x, matrix, batch, outputs);
  require(std::all_of(x.data, x.data + inputs, [](float value) { return value == 0; }), "another rank's token");
  embed(pool, x, matrix, batch, 0);
  require(std::equal(x.data, x.data + inputs, &weights[(outputs - 1) * inputs]), "embed");
  const std::vector<float> features(inputs, 3.f);
  const float* const features_by_token[] = {features.data()};
  batch.features = features_by_token;
  embed(pool, x, matrix, batch, outputs);
  require(std::equal(features.begin(), features.end(), x.data), "an image's features");
}

double float8(unsigned code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  return (code & 128 ? -1 : 1) * std::ldexp(exponent ? 8 + mantissa : mantissa, std::max(exponent, 1) - 10);
}

// Three experts in one stack, of which this rank has the last two, with their columns in an order of their own.
void check_packed_experts(Type type, int tokens, int width, int inputs, int group) {
  const int bits = type == kInt4 ? 4 : 8, groups = inputs / group, words = inputs * bits / 32, chosen = 2;
  std::vector<uint32_t> codes(2 * width * words), scales(2 * width * groups);
  for (uint32_t& word : codes) word = generator();
  for (uint32_t& word : scales)
    word = bit_cast<uint32_t>((1 + generator() % 9) / 4096.f) | generator() % (1 << bits) * (type != kFloat8);
  std::vector<int32_t> orders(2 * inputs);
  for (int32_t& column : orders) column = static_cast<int>(generator() % 41) - 1;
  const int32_t places[] = {-1, 1, 0};
  Matrix matrix{nullptr, width, inputs, type, false, group, 3, 0, places, orders.data()};
  std::vector<uint32_t> stack(2 * ceil_div(width, kPanel) * matrix.panel_words());
  matrix.data = stack.data(), matrix.place_bytes = 2 * stack.size();
  for (int place : {0, 1}) {
    write_packed_rows(pool, matrix.at(place), 0, width, &codes[place * width * words], &scales[place * width * groups]);
  }

  const int pairs = tokens * chosen;
  std::vector<int32_t> rows(pairs), owners(pairs), starts(4);
  std::vector<float> weights(pairs);
  const Routes routes{3, chosen, false, true, 1, 3, rows.data(), weights.data(), owners.data(), starts.data()};
  OwnedRows logits(tokens, 3), x(tokens, 40), arranged(pairs, inputs), products(pairs, width), out(tokens, width);
  route(routes, logits, nullptr);
  arrange(pool, arranged, x, matrix, &routes, true);
  linear(pool, products, arranged, matrix, nullptr, &routes);
  combine(pool, out, products, routes);
  for (int token = 0; token < tokens; token++) {
    const float* own = logits.row(token);
    int best[] = {0, 1, 2};
    std::stable_sort(best, best + 3, [&](int a, int b) { return own[a] > own[b]; });
    for (int n = 0; n < width; n++) {
      double sum = 0;
      for (int i = 0; i < chosen * inputs; i++) {
        const int expert = best[i / inputs], place = places[expert], k = i % inputs, row = place * width + n;
        if (place < 0 || orders[place * inputs + k] < 0) continue;
        const uint32_t code = codes[row * words + k * bits / 32] >> k * bits % 32 & ((1 << bits) - 1);
        const uint32_t scale = scales[row * groups + k / group];
        const double value = type == kFloat8 ? float8(code) : double(code) - (scale & 255);
        const double share = std::exp(own[expert]) / (std::exp(own[best[0]]) + std::exp(own[best[1]]));
        sum += share * value * bit_cast<float>(scale & ~255u) * x.row(token)[orders[place * inputs + k]];
      }
      require(near(out.row(token)[n], sum), "packed experts");
    }
  }
}

// From plain rows to a product. Rounding the activations may cost half a step of each block's 16 bits, and no more.
void check_quantized(Type type, int rows, int width, int inputs, int group) {
  const Type code = type == kShortInt4 ? kInt4 : type;
  const int bits = code == kInt4 ? 4 : 8, groups = inputs / group;
  std::vector<float> weights = randoms(width * inputs), scales(width * groups);
  std::vector<uint8_t> zeros(scales.size());
  std::vector<uint32_t> codes(weights.size() * bits / 32), words(scales.size());
  uint8_t* const bytes = reinterpret_cast<uint8_t*>(codes.data());
  const Recipe recipe{code, group, 6, 0x1p-48f, {1, 1, 1, 1, 1, 1, 1.02f, 0.98f}};
  quantize_rows(pool, recipe, weights.data(), kFloat32, width, inputs, bytes, scales.data(), zeros.data());
  for (size_t i = 0; i < words.size(); i++) words[i] = bit_cast<uint32_t>(scales[i]) | zeros[i];
  for (size_t i = 0; i < weights.size(); i++) {
    const unsigned own = bytes[i * bits / 8] >> i * bits % 8 & ((1 << bits) - 1);
    const float held = (code == kFloat8 ? float8(own) : double(own) - zeros[i / group]) * scales[i / group];
    require(std::abs(held - weights[i]) <= (code == kInt8 ? 0.04 : 0.11), "a code is near its weight");
    weights[i] = held;
  }
  Matrix matrix{nullptr, width, inputs, type, false, group};
  std::vector<uint32_t> panels(ceil_div(width, kPanel) * matrix.panel_words());
  matrix.data = panels.data();
  write_packed_rows(pool, matrix, 0, width, codes.data(), words.data());
  OwnedRows x(rows, inputs), out(rows, width), alone(1, width);
  for (float& value : x.values) value *= 1.1f;
  std::fill_n(x.data, 32, 0.f);
  linear(pool, out, x, matrix, nullptr);
  for (int row = 0; row < rows; row++) {
    uses_vnni = row % 2 && has_vnni();
    linear(pool, alone, {x.row(row), &alone.rows, inputs, x.stride}, matrix, nullptr);
    require(std::equal(alone.data, alone.data + width, out.row(row)), "a row alone, with or without VNNI");
    for (int n = 0; n < width; n++) {
      const double sum = std::inner_product(x.row(row), x.row(row) + inputs, &weights[n * inputs], 0.);
      require(std::abs(out.row(row)[n] - sum) < 5 * std::sqrt(inputs) * 1.1 / 65534, "a quantized product");
    }
  }
  uses_vnni = has_vnni();
  for (float poison : {kInfinity, std::nanf("")}) {
    x.data[inputs - 1] = poison;
    linear(pool, out, x, matrix, nullptr);
    require(std::none_of(out.data, out.data + width, [](float y) { return std::isfinite(y); }), "NaN is passed on");
  }
  if (type != kInt8) return;
  OwnedBatch batch(0, 1, 0);
  batch.table.tokens(0)[0] = width - 1;
  embed(pool, x, matrix, batch, 0);
  require(std::equal(x.data, x.data + inputs, &weights[(width - 1) * inputs]), "a quantized embedding");
}

// Many rows may share unpacked codes, 256 inputs at a time. A group can lie across that boundary.
void check_long_rows(Type type, int inputs, int group) {
  Matrix matrix{nullptr, 40, inputs, type, false, group};
  std::vector<uint32_t> panels(2 * matrix.panel_words());
  for (uint32_t& word : panels) word = (generator() & 0x01ffffffu) | 0x3c000000u;  // As a scale, it is near 2^-5.
  matrix.data = panels.data();
  OwnedRows x(17, inputs), out(17, 40), alone(1, 40);
  x.row(16)[300] = kInfinity;
  for (bool vnni : {false, has_vnni()}) {
    uses_vnni = vnni;
    linear(pool, out, x, matrix, nullptr);
    for (int row = 0; row < 17; row++) {
      linear(pool, alone, {x.row(row), &alone.rows, inputs, x.stride}, matrix, nullptr);
      const auto agree = [&](float a, float b) { return row == 16 ? std::isnan(a) && std::isnan(b) : a == b; };
      require(std::equal(alone.data, alone.data + 40, out.row(row), agree), "a long row alone");
    }
  }
}

// The largest codes times the largest activations, over the longest block.
void check_largest_sum() {
  Matrix matrix{nullptr, 1, 512, kInt8, false, 512};
  std::vector<uint32_t> codes(128, ~0u), scales{bit_cast<uint32_t>(1.f)}, panel(matrix.panel_words());
  matrix.data = panel.data();
  write_packed_rows(pool, matrix, 0, 1, codes.data(), scales.data());
  OwnedRows x(1, 512), out(1, 1);
  std::fill(x.values.begin(), x.values.end(), -1.f);
  linear(pool, out, x, matrix, nullptr);
  require(near(out.data[0], -255 * 512), "no sum overflows");
}

// Two sources that keep some of a file's columns give what write_rows does, and hash as their rows do. The weights of
// the last `large` inputs are outside the window that the first stretch of a compact panel sets.
void check_reading(Type type, bool gated, int outputs, int inputs, int large = 0) {
  const int stored = inputs + 7, cut = 1 + generator() % (outputs - 1), size = round_up(outputs, kPanel) * inputs;
  std::vector<BFloat> whole(outputs * stored), kept(outputs * inputs);
  for (BFloat& weight : whole) weight.bits = 0x3c00 + generator() % 0x300;
  for (int i = 0; i < outputs * large; i++) whole[i / large * stored + 2 + inputs - i % large].bits += 0x200;
  for (size_t i = 0; i < kept.size(); i++) kept[i] = whole[i / inputs * stored + 3 + i % inputs];
  std::FILE* file = std::tmpfile();
  std::fwrite(whole.data(), 2, whole.size(), file), std::fflush(file);
  std::vector<uint32_t> sums[2] = {std::vector<uint32_t>(kDigestWords), std::vector<uint32_t>(kDigestWords)};
  FileRows sources[] = {{0, 2 * stored, sums[0].data(), fileno(file), 0, cut, 3, kBFloat16},
                        {2 * cut * stored, 2 * stored, sums[1].data(), fileno(file), cut, outputs - cut, 3, kBFloat16}};
  std::vector<uint16_t> read(size * (type == kFloat32 ? 2 : 1)), written(read.size());
  std::vector<uint8_t> flags(ceil_div(outputs, kPanel)), other_flags(flags.size());
  Matrix ours{read.data(), outputs, inputs, type, gated}, theirs{written.data(), outputs, inputs, type, gated};
  ours.compact = flags.data(), theirs.compact = other_flags.data();
  require(read_panels(ours, 0, flags.size(), sources, 2) == -1, "a file is read");
  write_rows(pool, theirs, 0, outputs, kept.data(), kBFloat16);
  require(!large || (flags[0] && flags == other_flags), "a panel whose first stretch misleads is still made compact");
  OwnedRows x(3, inputs), first(3, outputs >> gated), second(3, outputs >> gated);
  linear(pool, first, x, ours, nullptr), linear(pool, second, x, theirs, nullptr);
  require(std::equal(first.row(2), first.row(2) + first.width, second.row(2)), "rows from a file");
  const auto digest = [&] {
    std::vector<uint32_t> own(kDigestWords);
    hash_rows(own.data(), reinterpret_cast<char*>(&kept[cut * inputs]), 0, outputs - cut, 2 * inputs, 2 * inputs);
    return own;
  };
  require(digest() == sums[1], "a digest does not depend on how rows come");
  kept.back().bits ^= 1;
  require(digest() != sums[1], "a digest shows the last bit");
  sources[1].offset += 2;
  require(read_panels(ours, 0, flags.size(), sources, 2) == 1 && errno == 0, "a file that ends early");
  std::fclose(file);
}

// With a last word of scales that is not full.
void check_float4(int rows, int width, int inputs, int group) {
  Matrix matrix{nullptr, width, inputs, kFloat4, false, group};
  const int words = inputs / 8, scale_words = matrix.scale_words();
  std::vector<uint32_t> codes(width * words), scales(width * scale_words),
      panels(ceil_div(width, kPanel) * matrix.panel_words());
  for (uint32_t& word : codes) word = generator();
  for (int i = 0; i < width * scale_words; i++) {
    scales[i] =
        i % scale_words ? (generator() & 0x0f0f0f0fu) | 0xe0e0e0e0u : bit_cast<uint32_t>((1 + generator() % 9) / 16.f);
  }
  matrix.data = panels.data();
  write_packed_rows(pool, matrix, 0, width, codes.data(), scales.data());
  OwnedRows x(rows, inputs), out(rows, width);
  linear(pool, out, x, matrix, nullptr);
  for (int i = 0; i < rows * width; i++) {
    const int n = i % width;
    double sum = 0;
    for (int k = 0; k < inputs; k++) {
      const int code = codes[n * words + k / 8] >> k % 8 * 4 & 15,
                scale = scales[n * scale_words + 1 + k / group / 4] >> k / group % 4 * 8 & 255;
      const double sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
      sum += (code & 8 ? -1 : 1) * sizes[code & 7] * std::ldexp(8 + scale % 8, scale / 8 - 32) * x.row(i / width)[k];
    }
    require(near(out.row(i / width)[n], sum * bit_cast<float>(scales[n * scale_words]), 1e-3), "4-bit floats");
  }
}

void check_per_head_linear(int rows, int outputs) {
  const int heads = 3, inputs = 9, size = round_up(outputs, kPanel) * inputs;
  const std::vector<float> weights = randoms(heads * outputs * inputs);
  std::vector<float> panels(heads * size);
  const Matrix stack{panels.data(), outputs, inputs, kFloat32, false, 0, heads, size * int64_t{sizeof(float)}};
  for (int head = 0; head < heads; head++)
    write_rows(pool, stack.at(head), 0, outputs, &weights[head * outputs * inputs], kFloat32);
  OwnedRows x(rows, heads * (inputs + 2)), out(rows, heads * (outputs + 1));
  const std::vector<float> before = out.values;
  per_head_linear(pool, out, x, stack);
  for (int i = 0; i < rows * out.width; i++) {
    const int row = i / out.width, column = i % out.width, head = column / (outputs + 1), n = column % (outputs + 1);
    const float* own = x.row(row) + head * (inputs + 2);
    const double expected = n == outputs
                                ? before[row * out.stride + column]
                                : std::inner_product(own, own + inputs, &weights[(head * outputs + n) * inputs], 0.);
    require(near(out.row(row)[column], expected), "a linear for each head");
  }
}

// Queries of zeros see every token alike, so the result is the mean of the latents. Those are signs, which a norm and
// every type leave as they are.
void check_latent_attention(Type type, int latent, int tokens) {
  const int head_starts[] = {0, 2}, size = latent + 2, blocks = ceil_div(tokens, kBlockSize);
  const std::vector<float> angles = randoms(2 * tokens), ones(latent, 1.f), scales(2, 0.25f);
  Attention attention{head_starts, angles.data(), nullptr, ones.data(), nullptr, 0, type, 1, size, 2, 0, 0, 1};
  attention.latent_size = latent, attention.cache_scales = type == kFloat8 ? scales.data() : nullptr;
  attention.block_stride = attention.head_elements();
  std::vector<char> cache(blocks * attention.block_stride * (type == kFloat32 ? 4 : type == kFloat16 ? 2 : 1), -1);
  attention.cache = cache.data();
  OwnedRows queries(tokens, 2 * size), unfolded(tokens, 2 * 5), latents(tokens, size), out(tokens, 2 * latent);
  for (float& value : latents.values) value = value < 0 ? -1 : 1;
  for (OwnedRows* zeros : {&queries, &unfolded}) std::fill(zeros->values.begin(), zeros->values.end(), 0.f);
  const OwnedBatch prefill(0, tokens, blocks);
  store_latents(pool, queries, unfolded, latents, attention, prefill);
  attend(pool, out, queries, attention, prefill);
  for (int d = 0; d < latent; d++) {
    double sum = 0;
    for (int token = 0; token < tokens; token++) {
      sum += latents.row(token)[d];
      require(near(out.row(token)[latent + d], sum / (token + 1)), "latent attention");
    }
  }
}

void check_wide_norm_and_gate() {
  OwnedRows qkv(3, 70), squares(3, 2), gated(3, 35);
  const std::vector<float> before = qkv.values, weight = randoms(50);
  const WideNorm norm{weight.data(), 30, 20, 40, 30, 10, 1e-5f};
  gate(pool, gated, qkv, {qkv.data + 35, &qkv.rows, 35, qkv.stride}, {});
  sum_squares(pool, squares, qkv, norm);
  normalize(pool, qkv, squares, norm);
  const float* old = &before[2 * qkv.stride];
  require(near(gated.row(2)[34], old[34] / (1 + std::exp(-old[34])) * old[69]), "gate");
  const double mean = std::inner_product(old + 40, old + 50, old + 40, 0.) / 10;
  require(near(qkv.row(2)[31], old[31] * weight[31] / std::sqrt(mean + 1e-5)) && qkv.row(2)[50] == old[50],
          "wide norm");
}

void check_norm(int rows, int width) {
  OwnedRows residual(rows, width), x(rows, width), out(rows, width);
  const std::vector<float> before = residual.values, weight = randoms(width);
  add_norm(pool, out, residual, x, weight.data(), 1e-5f);
  for (int row = 0; row < rows; row++) {
    const float* sum = residual.row(row);
    const double scale = 1 / std::sqrt(std::inner_product(sum, sum + width, sum, 0.) / width + 1e-5);
    for (int i = 0; i < width; i++) {
      require(sum[i] == before[row * x.stride + i] + x.row(row)[i], "add");
      require(near(out.row(row)[i], sum[i] * scale * weight[i]), "norm");
    }
  }
}

// Three query heads share the first KV head, and one has the second. Every position turns by a right angle, which
// leaves dot products as they were only if queries and keys are both rotated.
void check_attention(Type type, int size, int window, int tokens) {
  const int head_starts[] = {0, 3, 4}, blocks = ceil_div(tokens, kBlockSize);
  std::vector<float> angles(tokens * size);
  for (int i = 0; i < tokens * size; i++) angles[i] = i % size >= size / 2;
  Attention attention{head_starts,
                      angles.data(),
                      nullptr,
                      nullptr,
                      nullptr,
                      0,
                      type,
                      2,
                      size,
                      size,
                      window,
                      0,
                      1 / std::sqrt(static_cast<float>(size))};
  attention.block_stride = 2 * attention.head_elements();
  std::vector<char> cache(blocks * attention.block_stride * (type == kFloat32 ? 4 : 2), -1);  // NaNs.
  attention.cache = cache.data();
  OwnedRows qkv(tokens, 8 * size), out(tokens, 4 * size), alone(1, 4 * size);
  const std::vector<float> plain = qkv.values;
  const auto head = [&](int token, int index) { return &plain[token * qkv.stride + index * size]; };
  const OwnedBatch prefill(0, tokens, blocks);
  rotate_and_store(pool, qkv, attention, prefill);
  attend(pool, out, qkv, attention, prefill);
  for (int token = tokens - 1; token >= 0; token -= 29) {
    attend(pool, alone, {qkv.row(token), &alone.rows, qkv.width, qkv.stride}, attention, OwnedBatch(token, 1, blocks));
    require(std::equal(alone.data, alone.data + alone.width, out.row(token)), "decode equals prefill");
    for (int query = 0; query < 4; query++) {
      std::vector<double> sums(size + 1);
      for (int seen = window ? std::max(0, token - window + 1) : 0; seen <= token; seen++) {
        const float *q = head(token, query), *key = head(seen, 4 + query / 3), *value = head(seen, 6 + query / 3);
        const double weight = std::exp(std::inner_product(q, q + size, key, 0.) / std::sqrt(size));
        for (int d = 0; d <= size; d++) sums[d] += weight * (d < size ? value[d] : 1);
      }
      for (int d = 0; d < size; d++) require(near(out.row(token)[query * size + d], sums[d] / sums[size]), "attention");
    }
  }
}

void check_encoder_attention(int size, int reach, int tokens) {
  const OwnedBatch batch(0, tokens, 0);
  OwnedRows qkv(tokens, 3 * size), out(tokens, size);
  attend_within(pool, out, qkv, {1, size, reach, nullptr, nullptr}, batch);
  for (int row = 0; row < tokens; row += 7) {
    double total = 0, last_column = 0;
    for (int key = 0; key < tokens; key++) {
      if (reach && std::abs(key - row) > reach) continue;
      const double score = std::inner_product(qkv.row(row), qkv.row(row) + size, qkv.row(key) + size, 0.0);
      const double weight = std::exp(score / std::sqrt(size));
      total += weight, last_column += weight * qkv.row(key)[3 * size - 1];
    }
    require(near(out.row(row)[size - 1], last_column / total), "encoder attention");
  }
}

void check_adapter(int rows, int outputs, int inputs, int rank) {
  const OwnedBatch batch(0, rows, 0);  // Its sequence has the adapter in slot 0.
  const std::vector<float> down = randoms(rank * inputs), up = randoms(rank * outputs);
  const float parts[] = {0, 0, static_cast<float>(outputs), 0};
  const AdapterContents contents{static_cast<float>(rank), 0, 0, 0};
  OwnedRows x(rows, inputs), y(rows, outputs);
  const std::vector<float> before = y.values;
  const AdapterStack stack{parts,    &contents, nullptr, nullptr, down.data(), up.data(), nullptr,
                           kFloat32, 1,         1,       rank,    inputs,      outputs};
  adapt(pool, y, x, stack, kEveryRow, batch);
  for (int at = 0; at < rows * outputs; at++) {
    const int row = at / outputs, column = at % outputs;
    double expected = before[row * y.stride + column];
    for (int j = 0; j < rank; j++) {
      expected +=
          up[j * outputs + column] * std::inner_product(x.row(row), x.row(row) + inputs, &down[j * inputs], 0.0);
    }
    require(near(y.row(row)[column], expected), "adapter");
  }
}

void check_sampling(int vocabulary) {
  OwnedRows logits(1, vocabulary);
  OwnedBatch batch(0, 1, 0);
  int words[OwnedBatch::kResultWidth];
  SampleResult& result = batch.table.result(words, 0);
  for (int token = 0; token < vocabulary; token++) logits.data[token] = -0.01f * ((token * 7 + 3) % vocabulary);
  for (unsigned seed = 0; seed < 50; seed++) {
    const Slot settings{seed, 1, vocabulary, 5, 3, 0, 0, 0.5f, 1, 0, 0, 0, 1};
    std::memcpy(batch.words.data(), &settings, sizeof settings);
    sample(pool, words, logits, batch);
    double total = 0, best = 0;
    int winner = -1;
    for (int token = 0; token < vocabulary; token++) {
      const double logit = logits.data[token],
                   speed = std::exp(logit / 0.5) / -std::log1p(-noise(noise_key(seed, 1), token));
      total += std::exp(logit);
      if (logit > -0.045 && speed > best) best = speed, winner = token;
    }
    require(result.token == winner && batch.table.tokens(0)[1] == winner, "top-k sampling");
    require(near(result.logprob, logits.data[winner] - std::log(total)), "logprob");
    require(logits.data[result.likeliest()[2].id] == -0.01f * 2, "top logprobs");
  }
  Slot& settings = *reinterpret_cast<Slot*>(batch.words.data());
  const int last = vocabulary - 1;
  settings.masked = 1;
  batch.words[sizeof(Slot) / 4 + last / 32] = ~0u << last % 32;
  sample(pool, words, logits, batch);
  require(result.token == last && result.rank == 0, "a mask");
  settings.prompt_length = 2, batch.table.tokens(0)[1] = 0;
  sample(pool, words, logits, batch);
  require(result.token == 0 && result.rank == 4 && batch.table.tokens(0)[1] == 0, "a prompt's own token");
}

// A sequence's first `tokens`, with its state in three blocks that are just large enough.
struct OwnedStates : States {
  std::vector<float> values;
  OwnedBatch batch;

  OwnedStates(int floats, int tokens) : values(3 * round_up(ceil_div(floats, 3), kStateUnit)), batch(0, tokens, 0) {
    const int stride = values.size() / 3;
    static_cast<States&>(*this) = {values.data(), stride, 3, stride / kStateUnit, OwnedBatch::kBlocks};
    for (int block = 0; block < 3; block++) batch.words[column + 6 + block] = 2 - block;
  }
};

void check_convolution(int channels, int taps, bool is_gated) {
  const int tokens = 6;
  OwnedStates states(kHistory * round_up(channels, kStateUnit), tokens);
  const OwnedRows x(tokens, channels * (is_gated ? 3 : 1)), out(tokens, channels);
  const std::vector<float> weight = randoms(channels * taps), bias = randoms(channels);
  convolve(pool, out, x, {weight.data(), bias.data(), channels, taps, is_gated}, states, states.batch);
  for (int row = 0; row < tokens; row++) {
    for (int i = 0; i < channels; i++) {
      double sum = bias[i];
      for (int age = 0; age < taps && age <= row; age++) {
        const float* own = x.row(row - age) + i;
        sum += weight[i * taps + taps - 1 - age] * own[0] * (is_gated ? own[channels] : 1);
      }
      require(near(out.row(row)[i], is_gated ? sum * x.row(row)[2 * channels + i] : sum / (1 + std::exp(-sum))),
              "convolution");
    }
  }
}

void check_recurrence(int keys, int values, bool is_delta) {
  const int tokens = 5, heads = 2;
  OwnedStates states(heads * round_up(keys, kStateUnit) * round_up(values, kStateUnit), tokens);
  const OwnedRows qkv(tokens, 2 * keys + heads * values), gates(tokens, 2 * heads), out(tokens, heads * values);
  const std::vector<float> rate = randoms(heads), bias = randoms(heads), skip = randoms(heads);
  const Recurrence own{1, heads, keys, values, rate.data(), bias.data(), is_delta ? nullptr : skip.data()};
  recur(pool, out, qkv, gates, own, states, states.batch);
  for (int column = 0; column < heads * values; column++) {
    std::vector<double> state(keys);
    for (int row = 0, head = column / values; row < tokens; row++) {
      const float *query = qkv.row(row), *key = query + keys, value = key[keys + column];
      const auto unit = [&](const float* x) {
        return is_delta ? 1 / std::sqrt(std::inner_product(x, x + keys, x, 1e-6)) : 1;
      };
      const double step = std::log1p(std::exp(gates.row(row)[head] + bias[head]));
      for (double& each : state) each *= std::exp(-std::exp(rate[head]) * step);
      const double recalled = std::inner_product(key, key + keys, state.begin(), 0.0) * unit(key);
      const double update =
          is_delta ? (value - recalled) / (1 + std::exp(-gates.row(row)[heads + head])) : step * value;
      for (int i = 0; i < keys; i++) state[i] += key[i] * unit(key) * update;
      const double sum = std::inner_product(query, query + keys, state.begin(), 0.0) * unit(query);
      require(near(out.row(row)[column], is_delta ? sum / std::sqrt(keys) : sum + skip[head] * value), "recurrence");
    }
  }
}

}  // namespace

int main() {
  for (Type type : {kFloat32, kFloat16, kBFloat16}) {
    for (int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 200}) {
      for (bool gated : {false, true}) check_linear(type, gated, rows, 1 + generator() % 90, 1 + generator() % 70);
    }
  }
  for (int rows : {1, 2, 3, 4, 5, 9}) check_linear(kBFloat16, rows % 2, rows, 33, 400);
  for (Type type : {kFloat32, kFloat16, kBFloat16}) check_linear(type, false, 2, 430, type == kBFloat16 ? 400 : 21);
  for (Type type : {kInt4, kInt8, kFloat8}) {
    for (int tokens : {1, 2, 30}) check_packed_experts(type, tokens, 1 + generator() % 70, 288, tokens == 2 ? 32 : 96);
  }
  for (int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 200}) {
    const int width = 1 + generator() % (rows < 20 ? 300 : 40);
    check_quantized(kShortInt4, rows, width, 96, 32), check_quantized(kInt8, rows, width, 192, 64);
    check_quantized(kFloat8, rows, width, 96, 96);
  }
  for (Type type : {kInt4, kShortInt4, kInt8}) {
    for (int group : {32, 96, 384, 1152}) check_long_rows(type, 1152, group);
  }
  check_long_rows(kFloat4, 608, 16), check_long_rows(kFloat4, 608, 32);
  check_largest_sum();
  for (Type type : {kFloat32, kFloat16, kBFloat16})
    check_reading(type, false, 77, 41), check_reading(type, true, 90, 300);
  for (int large : {1, 36, 40, 300}) check_reading(kBFloat16, false, 64, 600, large);
  for (int rows : {1, 7}) check_float4(rows, 37, 96, 16), check_float4(rows, 5, 288, 32);
  for (int rows : {1, 200}) check_per_head_linear(rows, 1), check_per_head_linear(rows, 170);
  for (Type type : {kFloat32, kFloat16, kFloat8}) check_latent_attention(type, 43, 270);
  check_wide_norm_and_gate();
  for (bool other : {false, true}) {
    check_convolution(5, 2, other), check_convolution(291, 4, other);
    check_recurrence(7, 37, other), check_recurrence(64, 32, other);
  }
  for (int width : {1, 15, 64, 577}) check_norm(30, width);
  for (Type type : {kFloat32, kFloat16}) {
    check_attention(type, 64, 0, 530);
    check_attention(type, 10, 270, 600);
    check_attention(type, 40, 1, 17);
  }
  check_encoder_attention(10, 0, 133), check_encoder_attention(33, 20, 400);
  check_adapter(1, 5, 3, 1), check_adapter(19, 77, 45, 6);
  for (int vocabulary : {9, 64, 201}) check_sampling(vocabulary);
  std::printf("%d lanes: %d checks passed\n", kLanes, checks);
}
