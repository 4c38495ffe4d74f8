// Turns one instruction set's vectors into a variant of every kernel.
//
// The including file names its table of kernels in MYLIB_VARIANT. It defines `Vec` and `Halves`
// (as many 16-bit values), `Bits` (as many 32-bit integers), the conversions between them and
// bytes, `root`, `stream`, `largest_in_block` and `SquareLanes`.
#pragma once

#include "codec.h"
#include "cpu/run.h"

namespace mylib {
namespace {

constexpr int kLanes = sizeof(Vec) / sizeof(float);
constexpr int kParts = kBlock / kLanes;
constexpr int kMostBlocks = 16;  // Their values stay in the first-level cache.
// A core's own prefetchers stop at each page, and keep too few lines in flight to fill the bus.
constexpr int64 kPrefetchElements = 1024;

struct Lanes {
  int64 index;

  MYLIB_INLINE Vec load(const void* data, DType dtype = DType::float32) const {
    if (dtype == DType::float32) return read<Vec>(here<const float>(data));
    return widen(read<Halves>(here<const uint16>(data)), dtype);
  }

  MYLIB_INLINE static Vec rounded(Vec value, DType dtype) {
    return dtype == DType::float32 ? value : widen(narrow(value, dtype), dtype);
  }

  MYLIB_INLINE Vec store(Vec value, void* data, DType dtype = DType::float32) const {
    if (dtype == DType::float32) return write(value, here<float>(data));
    return widen(write(narrow(value, dtype), here<uint16>(data)), dtype);
  }

  // Saves reading in the lines that are about to be overwritten.
  MYLIB_INLINE void store_past_cache(Vec value, void* data, DType dtype) const {
    if (dtype == DType::float32 || uint64(data) % sizeof(Halves) != 0) {
      store(value, data, dtype);
    } else {
      stream(reinterpret_cast<Halves*>(static_cast<uint16*>(data) + index), narrow(value, dtype));
    }
  }

  // Each byte is signed.
  MYLIB_INLINE Bits load_bytes(const void* data) const {
    return from_bytes(here<const signed char>(data));
  }

  MYLIB_INLINE void store_bytes(Bits bits, void* data) const {
    to_bytes(bits, static_cast<signed char*>(data) + index);
  }

  MYLIB_INLINE Bits indices() const {
    static constexpr uint32 kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Bits>(kCounting) + uint32(index);
  }

 private:
  template <class T, class Void>
  MYLIB_INLINE T* here(Void* data) const {
    T* address = static_cast<T*>(data) + index;
    if constexpr (kLanes > 1) __builtin_prefetch(address + kPrefetchElements);
    return address;
  }

  template <class T>
  MYLIB_INLINE static T read(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
  }

  template <class T>
  MYLIB_INLINE static T write(T value, void* to) {
    __builtin_memcpy(to, &value, sizeof value);
    return value;
  }

  MYLIB_INLINE static Vec widen(Halves halves, DType dtype) {
    return dtype == DType::bfloat16 ? from_bfloat16(halves) : from_float16(halves);
  }

  MYLIB_INLINE static Halves narrow(Vec value, DType dtype) {
    return dtype == DType::bfloat16 ? to_bfloat16(value) : to_float16(value);
  }
};

template <class Body>
MYLIB_INLINE void for_each(Range range, Body body) {
  int64 index = range.begin;
  for (; index + kLanes <= range.end; index += kLanes) body(Lanes{index});
  if constexpr (kLanes > 1) {
    for (; index < range.end; ++index) body(Element{index});
  }
}

template <class Body>
MYLIB_INLINE void for_each_run(Range range, Body body) {
  for (int64 index = range.begin; index < range.end; index += kMostBlocks * kBlock) {
    const int64 left = (range.end - index) / kBlock;
    body(index, uint32(left < kMostBlocks ? left : kMostBlocks));
  }
}

// The compiler's own operators work on whole vectors.
template <class Function, class... Vectors>
MYLIB_INLINE auto lanewise(Function function, Vectors... vectors) {
  return function(vectors...);
}

template <class Body>
MYLIB_INLINE void for_each_index(Range range, Body body) {
  for (int64 index = range.begin; index < range.end; ++index) body(index);
}

class Sum {
 public:
  MYLIB_INLINE void add(double value) { rest_ += value; }
  MYLIB_INLINE void add_squares(float value) { rest_ += double(value) * value; }
  template <class V>
  MYLIB_INLINE void add_squares(V values) { lanes_.add(values); }
  MYLIB_INLINE void write(double* out) const { *out = lanes_.total() + rest_; }

 private:
  SquareLanes lanes_;
  double rest_ = 0;
};

}  // namespace
}  // namespace mylib

#include "kernels.h"

namespace mylib {
namespace {

template <class Arguments>
void process_chunks(const void* packed, Range chunks) {
  Arguments arguments;
  __builtin_memcpy(&arguments, packed, sizeof arguments);
  for (int64 chunk = chunks.begin; chunk < chunks.end; ++chunk) process(arguments, chunk);
  finish_streams();
}

}  // namespace

#define MYLIB_ENTRY(name, Arguments) {#name, sizeof(Arguments), process_chunks<Arguments>},
extern const Kernel MYLIB_VARIANT[] = {MYLIB_KERNELS(MYLIB_ENTRY){}};

}  // namespace mylib
