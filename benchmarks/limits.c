// Prints how many bytes a second `threads` threads can read from memory, and how many float32 operations they can do.
// Each is the best of many passes. Usage: limits THREADS
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
enum { kWidth = 64, kChains = 24 };
#elif defined(__AVX2__)
enum { kWidth = 32, kChains = 12 };
#else
enum { kWidth = 16, kChains = 24 };
#endif
enum { kPasses = 20, kShareBytes = 256 << 20, kHugePage = 2 << 20, kRounds = 5000000, kMostThreads = 1024 };

typedef float Floats __attribute__((vector_size(kWidth)));
typedef int Words __attribute__((vector_size(kWidth)));

static volatile float sink = 1;

// Processors differ in whether one run of addresses or several are read faster, and in whether a prefetch helps.
static inline void* read_share(const Words* share, const int runs, const int ahead) {
  const size_t length = kShareBytes / sizeof(Words) / runs, line = 64 / sizeof(Words);
  Words sum = {0};
  for (size_t at = 0; at < length; at += line) {
    for (int run = 0; run < runs; run++) {
      if (ahead) __builtin_prefetch((const char*)(share + run * length + at) + ahead, 0, 2);
      sum ^= share[run * length + at];
    }
  }
  sink = sum[0];
  return NULL;
}

static void* read_plainly(void* share) { return read_share(share, 1, 0); }
static void* read_ahead(void* share) { return read_share(share, 1, 4096); }
static void* read_four_runs(void* share) { return read_share(share, 4, 0); }

static void* multiply_and_add(void* unused) {
  Floats chains[kChains], half = (Floats){0} + sink / 2;
  for (int i = 0; i < kChains; i++) chains[i] = half + (float)i;
  for (int round = 0; round < kRounds; round++) {
#pragma GCC unroll 24
    for (int i = 0; i < kChains; i++) chains[i] = chains[i] * half + half;
  }
  Floats sum = {0};
  for (int i = 0; i < kChains; i++) sum += chains[i];
  for (int lane = 0; lane < kWidth / 4; lane++) sink = sum[lane] > 0;
  return unused;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double best_seconds(void* (*work)(void*), char* memory, int threads, double best) {
  for (int pass = 0; pass < kPasses; pass++) {
    pthread_t ids[kMostThreads];
    const double start = now();
    for (int i = 0; i < threads; i++) pthread_create(&ids[i], NULL, work, memory + (size_t)i * kShareBytes);
    for (int i = 0; i < threads; i++) pthread_join(ids[i], NULL);
    const double seconds = now() - start;
    if (seconds < best) best = seconds;
  }
  return best;
}

int main(int count, char** arguments) {
  const int threads = count == 2 ? atoi(arguments[1]) : 0;
  const size_t bytes = (size_t)threads * kShareBytes;
  char* memory = threads > 0 && threads <= kMostThreads ? aligned_alloc(kHugePage, bytes) : NULL;
  if (!memory) return fputs("give a number of threads, with 256 MiB free for each\n", stderr), 1;
  madvise(memory, bytes, MADV_HUGEPAGE);
  memset(memory, 1, bytes);
  double reading = best_seconds(read_plainly, memory, threads, 1e9);
  reading = best_seconds(read_ahead, memory, threads, reading);
  reading = best_seconds(read_four_runs, memory, threads, reading);
  sink = 1;
  const double operations = 2.0 * (kWidth / 4) * kChains * kRounds * threads;
  printf("%g %g\n", bytes / reading, operations / best_seconds(multiply_and_add, memory, threads, 1e9));
}
