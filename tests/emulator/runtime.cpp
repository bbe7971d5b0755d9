#include "runtime.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <vector>

#include "fiber.h"

namespace emulator {

Place place;

namespace {

struct Copy {
  char* target;
  char bytes[16];
  unsigned size;
  int group;
};

enum class Waiting { kNothing, kWarp, kBlock };
using WarpOp = void (*)(void* const* lanes);  // Given each lane's operands.

struct Thread {
  Fiber fiber;
  Waiting waiting;
  WarpOp op;
  void* operands;
  std::vector<Copy> copies;
  size_t landed;  // How many of them.
  int groups;
};

Thread padded_threads[1 + 1024];  // Going backwards, a warp ends before its first lane.
Thread* const threads = padded_threads + 1;
Thread* self;
Context scheduler;
Thread *next_lane, *end_of_warp;
int lane_step;  // 1, or -1 to go backwards.
char* shared;
unsigned shared_size;
void (*kernel)(void**);
void** arguments;
char fault[200];

void record_fault(const char* what) {
  snprintf(fault, sizeof fault, "%s, in thread %u of block (%u, %u)", what, place.thread.x, place.block.x,
           place.block.y);
}

// From a fiber, which is never resumed.
void fail(const char* what) {
  record_fault(what);
  switch_context(self->fiber.context(), &scheduler);
}

// Straight to the warp's next lane that can run, which is quick, since it returns along the same calls. After the
// last, to the scheduler.
void pass_on(Context* from) {
  for (; next_lane != end_of_warp; next_lane += lane_step) {
    if (!next_lane->fiber.running() || next_lane->waiting != Waiting::kNothing) continue;
    self = next_lane, next_lane += lane_step;
    place.thread.x = self - threads;
    return switch_context(from, self->fiber.context());
  }
  if (from != &scheduler) switch_context(from, &scheduler);
}

char* shared_bytes_at(unsigned address, unsigned size) {
  if (address % size) fail("a shared address is not aligned");
  if (address < kSharedStart || address - kSharedStart + size > shared_size) fail("a shared address is out of bounds");
  return shared + (address - kSharedStart);
}

void join_warp(WarpOp op, void* operands) {
  self->op = op, self->operands = operands, self->waiting = Waiting::kWarp;
  pass_on(self->fiber.context());
}

void run_thread() {
  kernel(arguments);
  self->fiber.finish();
  pass_on(self->fiber.context());
}

// Until each lane has ended or is at a barrier.
void run_warp(Thread* lanes, bool backwards) {
  while (true) {
    next_lane = backwards ? lanes + 31 : lanes, lane_step = backwards ? -1 : 1;
    end_of_warp = next_lane + 32 * lane_step;
    pass_on(&scheduler);
    const auto at_warp_op = [](const Thread& lane) { return lane.waiting == Waiting::kWarp; };
    if (*fault || std::none_of(lanes, lanes + 32, at_warp_op)) return;
    void* operands[32];
    for (int i = 0; i < 32; i++) {
      if (!at_warp_op(lanes[i]) || lanes[i].op != lanes[0].op) return record_fault("a warp's lanes have diverged");
      operands[i] = lanes[i].operands, lanes[i].waiting = Waiting::kNothing;
    }
    lanes[0].op(operands);
  }
}

void run_block(int count, bool backwards) {
  memset(shared, 0xff, shared_size);
  for (Thread* thread = threads; thread < threads + count; thread++) {
    thread->fiber.start(run_thread);
    thread->copies.clear(), thread->landed = thread->groups = 0;
  }
  for (int at_barrier = count; at_barrier && !*fault;) {
    for (int i = 0; i < count; i++) {
      threads[i].waiting = Waiting::kNothing;
      for (size_t j = threads[i].landed; j < threads[i].copies.size(); j++) {
        memset(threads[i].copies[j].target, 0xff, threads[i].copies[j].size);  // It may land at any time.
      }
    }
    for (int i = 0; i < count && !*fault; i += 32) run_warp(threads + (backwards ? count - 32 - i : i), backwards);
    at_barrier = std::count_if(threads, threads + count, [](Thread& each) { return each.fiber.running(); });
    if (at_barrier && at_barrier < count && !*fault) record_fault("only some threads reach a barrier");
  }
}

struct Shuffle {
  unsigned long long value;
  int mask;
};

void run_shuffle(void* const* lanes) {
  unsigned long long values[32];
  const auto at = [&](int lane) { return static_cast<Shuffle*>(lanes[lane]); };
  for (int lane = 0; lane < 32; lane++) values[lane] = at(lane)->value;
  for (int lane = 0; lane < 32; lane++) at(lane)->value = values[lane ^ at(lane)->mask];
}

struct MatrixLoad {
  unsigned* out;
  int count;
  bool transposed;
  const unsigned short* row;
};

// The layout of the PTX manual's ldmatrix.
void run_matrix_load(void* const* lanes) {
  const auto at = [&](int lane) { return static_cast<MatrixLoad*>(lanes[lane]); };
  for (int lane = 0; lane < 32; lane++) {
    for (int matrix = 0; matrix < at(lane)->count; matrix++) {
      const auto element = [&](int along) -> unsigned {
        return at(lane)->transposed ? at(8 * matrix + along)->row[lane / 4] : at(8 * matrix + lane / 4)->row[along];
      };
      at(lane)->out[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
    }
  }
}

struct Product {
  float* sums;
  const unsigned* a;
  unsigned b[2];
  bool bfloat16;
};

// The layout of the PTX manual's mma.m16n8k16.
void run_product(void* const* lanes) {
  using Row = float __attribute__((vector_size(32)));
  unsigned short narrow_a[16][16], narrow_b[16][8];
  for (int lane = 0; lane < 32; lane++) {
    const Product& own = *static_cast<Product*>(lanes[lane]);
    const int group = lane / 4, along = lane % 4 * 2;
    for (int i = 0; i < 4; i++) memcpy(&narrow_a[group + i % 2 * 8][along + i / 2 * 8], own.a + i, 4);
    for (int i = 0; i < 4; i++) narrow_b[along + i % 2 + i / 2 * 8][group] = own.b[i / 2] >> i % 2 * 16;
  }
  const bool bfloat16 = static_cast<Product*>(lanes[0])->bfloat16;
  float a[16][16], b[16][8];
  for (int k = 0; k < 16; k++) {
    for (int m = 0; m < 16; m++) a[k][m] = widen(narrow_a[k][m], bfloat16);
    for (int n = 0; n < 8; n++) b[k][n] = widen(narrow_b[k][n], bfloat16);
  }
  Row sums[16] = {};
  for (int k = 0; k < 16; k++) {
    Row row;
    memcpy(&row, b[k], sizeof row);
    for (int m = 0; m < 16; m++) sums[m] += a[m][k] * row;
  }
  for (int lane = 0; lane < 32; lane++) {
    float* own = static_cast<Product*>(lanes[lane])->sums;
    for (int i = 0; i < 4; i++) own[i] += sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace

const char* launch(unsigned grid_x, unsigned grid_y, unsigned count, unsigned shared_bytes, bool backwards,
                   void (*entry)(void**), void** values) {
  if (!grid_x || !grid_y || grid_y > 65535 || !count || count > 1024 || count % 32) return "the launch has a bad shape";
  place = {{}, {}, {count, 1, 1}, {grid_x, grid_y, 1}};
  kernel = entry, arguments = values, shared_size = shared_bytes, *fault = 0;
  if (posix_memalign(reinterpret_cast<void**>(&shared), 128, shared_bytes)) return "out of memory";
  for (unsigned blocks = grid_x * grid_y, i = 0; i < blocks && !*fault; i++) {
    const unsigned block = backwards ? blocks - 1 - i : i;
    place.block = {block % grid_x, block / grid_x, 0};
    run_block(count, backwards);
  }
  free(shared);
  return *fault ? fault : nullptr;
}

char* shared_memory() { return shared; }

void wait_for_block() {
  self->waiting = Waiting::kBlock;
  pass_on(self->fiber.context());
}

void pause() { usleep(20); }

unsigned long long shuffle_xor(unsigned long long value, int mask) {
  Shuffle operands = {value, mask};
  join_warp(run_shuffle, &operands);
  return operands.value;
}

void load_matrices(unsigned* out, int count, bool transposed, unsigned row_address) {
  const char* row = place.thread.x % 32 < 8u * count ? shared_bytes_at(row_address, 16) : nullptr;
  MatrixLoad operands = {out, count, transposed, reinterpret_cast<const unsigned short*>(row)};
  join_warp(run_matrix_load, &operands);
}

void mma(float* sums, const unsigned* a, unsigned b0, unsigned b1, bool bfloat16) {
  Product operands = {sums, a, {b0, b1}, bfloat16};
  join_warp(run_product, &operands);
}

void copy_async(unsigned shared_address, const void* bytes, unsigned size) {
  Copy copy = {shared_bytes_at(shared_address, size), {}, size, self->groups};
  memcpy(copy.bytes, bytes, size);
  memset(copy.target, 0xff, size);
  self->copies.push_back(copy);
}

void commit_copies() { self->groups++; }

void wait_for_copies(int pending) {
  for (; self->landed < self->copies.size(); self->landed++) {
    const Copy& copy = self->copies[self->landed];
    if (copy.group >= self->groups - pending) return;
    memcpy(copy.target, copy.bytes, copy.size);
  }
}

float widen(unsigned short bits, bool bfloat16) {
  if (bfloat16) return same_bits<float>(unsigned(bits) << 16);
  const unsigned magnitude = bits & 0x7fff, sign = unsigned(bits & 0x8000) << 16;
  const unsigned finite = same_bits<unsigned>(same_bits<float>(sign | magnitude << 13) * 0x1p112f);
  return same_bits<float>(finite | (magnitude >= 0x7c00 ? 0x7f800000 : 0));
}

// To the nearest, with ties to even.
unsigned short narrow(float value, bool bfloat16) {
  const unsigned bits = same_bits<unsigned>(value), sign = bits >> 16 & 0x8000;
  if (std::isnan(value)) return 0x7fff;
  if (bfloat16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (std::fabs(value) >= 65520.f) return sign | 0x7c00;
  const int exponent = std::max(int(bits >> 23 & 0xff) - 127, -14);
  const float scaled = std::fabs(value) * same_bits<float>((127 + 10 - exponent) << 23);
  return sign | (((exponent + 14) << 10) + int(std::nearbyint(scaled)));
}

// A double holds the product exactly. Going to float by rounding to odd keeps the second rounding from being wrong.
unsigned fma_pairs(unsigned a, unsigned b, unsigned c, bool bfloat16) {
  unsigned pair = 0;
  for (int shift : {0, 16}) {
    const double exact =
        double(widen(a >> shift, bfloat16)) * widen(b >> shift, bfloat16) + widen(c >> shift, bfloat16);
    const float nearest = float(exact);
    unsigned bits = same_bits<unsigned>(nearest);
    if (std::isfinite(nearest) && nearest != exact) bits = (bits - (std::fabs(nearest) > std::fabs(exact))) | 1;
    pair |= unsigned(narrow(same_bits<float>(bits), bfloat16)) << shift;
  }
  return pair;
}

}  // namespace emulator
