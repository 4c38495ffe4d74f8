// How tensors are described to a kernel. mylib/ops/batch.py writes these tables.
#pragma once

#include "portable.h"

namespace mylib {

enum class DType : int { float32, bfloat16, float16 };

// Work is shared out in chunks of this many elements. Each chunk is summed alone, and those sums
// are added in a fixed order, so no result depends on the number of threads or blocks.
constexpr int64 kChunk = 16384;

struct Span {
  void* master;
  const void* grad;
  void* first_state;
  void* second_state;
  void* weights;     // may be null
  void* correction;  // may be null; the byte below each of a bfloat16 master's two
  int64 length;
  int64 first_chunk;
  DType master_dtype, grad_dtype, weights_dtype;
  int follows_weights;  // they may have been edited since they were rounded from the master
  int is_encoded;       // the state is in blocks of the codec, and not floats
  int is_stochastic;    // in how it rounds a bfloat16 master
  uint32 origin;        // where the span's elements are in the stream of noise
  int padding;
};

struct Table {
  const Span* spans;
  int64 count;
};

struct Range {
  int64 begin, end;
};

// The last span that starts at or before the chunk, which passes over the empty ones.
MYLIB_INLINE int64 find_span(const Table& table, int64 chunk) {
  int64 low = 0, high = table.count;
  while (high - low > 1) {
    const int64 middle = (low + high) / 2;
    if (table.spans[middle].first_chunk <= chunk) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

MYLIB_INLINE Range elements_of(int64 chunk, int64 length) {
  const int64 end = (chunk + 1) * kChunk;
  return {chunk * kChunk, end < length ? end : length};
}

MYLIB_INLINE Range elements_of(int64 chunk, const Span& span) {
  return elements_of(chunk - span.first_chunk, span.length);
}

MYLIB_INLINE Range chunks_of(const Span& span) {
  return {span.first_chunk, span.first_chunk + (span.length + kChunk - 1) / kChunk};
}

}  // namespace mylib
