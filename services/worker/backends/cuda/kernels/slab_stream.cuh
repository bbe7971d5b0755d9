// Brings keys and values from the paged cache, which attention.cu describes, to shared memory.
#pragma once

#include "cache.cuh"
#include "softmax.cuh"

namespace tokenyard {

constexpr int kThreads = 32 * WARPS;

// A tile passes through shared memory in slabs of columns: its keys' slabs, and then one of values.
constexpr int kSlab = KEY_SIZE <= 64 && kValues <= 64 ? 64 : 128, kKeySlabs = (KEY_SIZE + kSlab - 1) / kSlab;
using Slab = SharedTile<kSlab>;
constexpr int kSlabBytes = kKeys * Slab::kRowBytes;

DEVICE constexpr int columns_of(int slab) {
  return slab == kKeySlabs ? kValues : slab == kKeySlabs - 1 ? KEY_SIZE - slab * kSlab : kSlab;
}

struct Pages {
  Cached *keys, *values;  // Of one KV head, in block 0.
  const int* blocks;
  int block_stride;
};

// Copies one slab after another to shared memory. Positions before `begin` and from `end` on arrive as zeros: their
// blocks may belong to another sequence, and hold NaN.
class SlabStream {
 public:
  DEVICE SlabStream(const Pages& pages, int band, int begin, int end)
      : keys_(pages.keys + own_row() % kBlockSize * KEY_SIZE + own_column()),
        values_(pages.values + own_row() % kBlockSize * VALUE_STRIDE + band * kValues + own_column()),
        blocks_(pages.blocks),
        block_stride_(pages.block_stride),
        begin_(begin),
        end_(end),
        start_(begin / kKeys * kKeys) {
    look_up();
  }

  DEVICE void fetch(int slab, unsigned stage) {
    const bool is_values = slab == kKeySlabs;
    if (start_ < end_ && has_columns(slab)) {
      UNROLL for (int first = 0; first < kKeys; first += kRowsAtOnce) {
        const Cached* from = is_values ? values_ + first % kBlockSize * VALUE_STRIDE
                                       : keys_ + first % kBlockSize * KEY_SIZE + slab * kSlab;
        const int position = start_ + first + own_row();
        copy_async(own_chunk(stage, first),
                   reinterpret_cast<const Chunk*>(from + Index(ids_[first * kIds / kKeys]) * block_stride_),
                   position >= begin_ && position < end_);
      }
    }
    if (is_values) start_ += kKeys, look_up();  // Early, so that the next copies need not wait for it.
    commit_copies();
  }

  // A thread widens the very codes that it copied, so it need not wait for the others.
  static DEVICE void widen_slab(int slab, unsigned stage, unsigned to) {
    UNROLL for (int first = 0; first < kKeys && has_columns(slab); first += kRowsAtOnce) {
      const Chunk codes = *shared_at<Chunk>(own_chunk(stage, first));
      UNROLL for (int half = 0; half < 2; half++) {
        Chunk elements;
        UNROLL for (int i = 0; i < 4; i++) elements.at[i] = widen_codes(codes.at[2 * half + i / 2], i % 2);
        *shared_at<Chunk>(Slab::below(to + Slab::offset(own_row(), own_column() / 8 + half), first)) = elements;
      }
    }
  }

 private:
  static constexpr int kColumnsInChunk = 16 / sizeof(Cached), kChunks = kSlab / kColumnsInChunk;
  static constexpr int kRowsAtOnce = kThreads / kChunks;
  static constexpr int kIds = kKeys / (kRowsAtOnce > kBlockSize ? kRowsAtOnce : kBlockSize);

  static DEVICE int own_row() { return thread() / kChunks; }
  static DEVICE int own_column() { return thread() % kChunks * kColumnsInChunk; }
  static DEVICE bool has_columns(int slab) { return columns_of(slab) == kSlab || own_column() < columns_of(slab); }
  static DEVICE unsigned own_chunk(unsigned stage, int first_row) {
    return FLOAT8_CACHE ? stage + 16 * (first_row * kChunks + thread())
                        : Slab::below(stage + Slab::own_chunk(), first_row);
  }

  DEVICE void look_up() {
    UNROLL for (int i = 0; i < kIds; i++) {
      const int position = start_ + i * (kKeys / kIds) + own_row();
      ids_[i] = position < end_ ? blocks_[static_cast<unsigned>(position) / kBlockSize] : 0;
    }
  }

  const Cached *keys_, *values_;
  const int* blocks_;
  int block_stride_, begin_, end_, start_, ids_[kIds];
};

}  // namespace tokenyard
