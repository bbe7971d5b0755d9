// A step's attention as the host cut it into items, and the units of those that a block takes.
#pragma once

#include "softmax.cuh"

namespace tokenyard {

constexpr int kRows = 16 * WARPS;

// As attention_work.py writes them.
struct Item {
  int first_token, tokens, slot, position;  // The position of its first token.
  int part_keys, part;                      // It takes the part-th stretch of this many keys, or with 0, all of them.
  int first_part;                           // Where its tokens' parts start. They go stretch by stretch.
};

struct Work {
  int count, most_tokens;

  DEVICE const Item& item(int index) const { return reinterpret_cast<const Item*>(this + 1)[index]; }
};

// What a block does at once: up to kRows of an item's rows, for one KV head and one band of its values.
struct Unit {
  Item item;
  int kv_head, band, first_head, group, first_row, end_row;

  DEVICE Unit(const Work& work, const int* head_starts, int kv_heads, int passes, int index) {
    first_row = index % passes * kRows, index /= passes;
    band = index % kBands, index /= kBands;
    kv_head = index % kv_heads, item = work.item(index / kv_heads);
    first_head = head_starts[kv_head], group = head_starts[kv_head + 1] - first_head;
    end_row = min(first_row + kRows, item.tokens * group);
  }

  DEVICE int position(int row) const { return item.position + min(row, end_row - 1) / group; }
  // The keys that its rows see, in all parts.
  DEVICE int first_key(int window) const { return first_visible(position(first_row), window); }
  DEVICE int last_key() const { return position(end_row - 1); }
  // A row's place among the item's [tokens, heads, kBands].
  DEVICE int place(int row, int heads) const {
    return (row / group * heads + first_head + row % group) * kBands + band;
  }
};

}  // namespace tokenyard
