// From a file into a plain matrix, a panel at a time, so that memory is read once and written once.
#include <unistd.h>

#include <cerrno>

#include "compact.h"
#include "matrix.h"

namespace tokenyard {
namespace {

constexpr int kDigestVectors = kDigestWords / kLanes;

// It can be undone, so a change to one word always shows.
ALWAYS_INLINE Bits stirred(Bits x) {
  x *= 0x9e3779b1u;
  return x ^ x >> 15;
}

// False if the file ends first, with errno at 0, or if it fails.
bool read_fully(int descriptor, char* target, int64_t size, int64_t offset) {
  for (int64_t done = 0; done < size;) {
    errno = 0;
    const ssize_t count = pread(descriptor, target + done, size - done, offset + done);
    if (count <= 0 && errno != EINTR) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

// The source's rows among the matrix's `first` to `end`, to where those belong if `first` is at `rows`. They are hashed
// from `skipped_bytes` on, for `kept_bytes`.
bool read_rows(char* rows, const FileRows& source, int first, int end, int64_t skipped_bytes, int64_t kept_bytes) {
  const int start = std::max(first, source.first_row), skipped = start - source.first_row;
  const int count = std::min(end, source.first_row + source.count) - start;
  if (count <= 0) return true;
  const int64_t stride = source.row_bytes;
  rows += (start - first) * stride;
  if (!read_fully(source.descriptor, rows, count * stride, source.offset + skipped * stride)) return false;
  hash_rows(source.sums, rows + skipped_bytes, skipped, count, kept_bytes, stride);
  return true;
}

}  // namespace

void hash_rows(uint32_t* sums, const char* rows, int first_row, int count, int64_t size, int64_t stride) {
  Bits totals[kDigestVectors], words[kDigestVectors];
  std::memcpy(totals, sums, sizeof totals);
  for (int row = 0; row < count; row++, rows += stride) {
    Bits states[kDigestVectors];
    UNROLL for (Bits& state : states) state = stirred(Bits{} + uint32_t(first_row + row + 1));
    const auto take = [&](const void* stripe) INLINED {
      UNROLL for (int i = 0; i < kDigestVectors; i++) {
        Bits own;
        std::memcpy(&own, static_cast<const char*>(stripe) + i * sizeof own, sizeof own);
        states[i] = stirred(states[i] + own);
      }
    };
    int64_t at = 0;
    for (; at + int64_t{sizeof words} <= size; at += sizeof words) take(rows + at);
    if (at < size) std::memset(words, 0, sizeof words), std::memcpy(words, rows + at, size - at), take(words);
    UNROLL for (int i = 0; i < kDigestVectors; i++) totals[i] += stirred(states[i]);
  }
  std::memcpy(sums, totals, sizeof totals);
}

int read_panels(const Matrix& matrix, int first_panel, int end_panel, const FileRows* sources, int count) {
  const bool compacts = matrix.compact && matrix.type == kBFloat16;
  const int64_t bytes = int64_t{matrix.inputs} * kPanel * (matrix.type == kFloat32 ? 4 : 2);
  const int span = matrix.gated ? matrix.outputs / 2 : matrix.outputs, together = matrix.gated ? kHalfPanel : kPanel;
  const int64_t stride = sources->row_bytes, size = sources->type == kFloat32 ? 4 : 2;
  const int64_t skipped = sources->first_column * size;
  thread_local std::vector<char> row_buffer;
  char* const rows = at_least(row_buffer, kPanel * stride);
  for (int index = first_panel; index < end_panel; index++) {
    const int first = index * together, end = std::min(span, first + together);
    if (end - first < together) std::memset(rows, 0, kPanel * stride);
    for (int base = 0, column = 0; base < matrix.outputs; base += span, column += together) {
      for (int at = 0; at < count; at++) {
        if (!read_rows(rows + column * stride, sources[at], base + first, base + end, skipped, matrix.inputs * size))
          return at;
      }
    }
    void* const target = static_cast<char*>(matrix.data) + index * bytes;
    const auto fill = [&](void* plain, int start, int depth) {
      const Matrix stretch{plain, kPanel, depth, matrix.type, kNoGates};
      write_plain_rows(stretch, 0, kPanel, rows + skipped + start * size, stride, sources->type);
    };
    BFloat* const panel = static_cast<BFloat*>(target);
    if (compacts && (matrix.compact[index] = make_compact_in_stretches(panel, matrix.inputs, fill))) continue;
    fill(target, 0, matrix.inputs);
    if (compacts) matrix.compact[index] = make_compact(panel, panel, matrix.inputs);
  }
  return -1;
}

}  // namespace tokenyard
