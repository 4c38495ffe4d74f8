// The GPU platform, for CUDA and HIP. Device code only: mylib/ops/driver.py launches it.
// A block takes a chunk at a time, and a thread four elements at a time.
#if defined(__HIP__) && !defined(__HIPCC_RTC__)
#include <hip/hip_runtime.h>
#endif

#include "codec.h"

namespace mylib {
namespace {

constexpr int kThreads = 256;  // in a block; mylib/ops/gpu.py launches as many
constexpr int kNarrowestWarp = 32;
constexpr int kLanes = 4;
constexpr int kParts = 1;  // A block of the codec is shared by eight neighbouring threads.
constexpr int kMostBlocks = 1;

struct alignas(16) Vec {
  float x, y, z, w;
};

struct alignas(8) Halves {
  uint16 x, y, z, w;
};

struct Bits {
  uint32 x, y, z, w;
};

MYLIB_INLINE Vec four(float x, float y, float z, float w) { return {x, y, z, w}; }
MYLIB_INLINE Bits four(uint32 x, uint32 y, uint32 z, uint32 w) { return {x, y, z, w}; }

template <class Function, class... Vectors>
MYLIB_INLINE auto lanewise(Function function, Vectors... v) {
  return four(function(v.x...), function(v.y...), function(v.z...), function(v.w...));
}

#define MYLIB_OPERATOR(op)                                   \
  MYLIB_INLINE Vec operator op(Vec a, Vec b) {               \
    return {a.x op b.x, a.y op b.y, a.z op b.z, a.w op b.w}; \
  }
MYLIB_OPERATOR(+)
MYLIB_OPERATOR(-)
MYLIB_OPERATOR(*)
MYLIB_OPERATOR(/)
MYLIB_INLINE Vec operator+(Vec a, float b) { return a + Vec{b, b, b, b}; }
MYLIB_INLINE Vec operator*(Vec a, float b) { return a * Vec{b, b, b, b}; }

#define MYLIB_LANEWISE(Result, function, Argument)                                         \
  MYLIB_INLINE Result function(Argument a) {                                               \
    return {mylib::function(a.x), mylib::function(a.y), mylib::function(a.z),              \
            mylib::function(a.w)};                                                         \
  }
MYLIB_LANEWISE(Vec, root, Vec)
MYLIB_LANEWISE(Vec, sign, Vec)
MYLIB_LANEWISE(Vec, flush_subnormal, Vec)
MYLIB_LANEWISE(Vec, from_bfloat16, Halves)
MYLIB_LANEWISE(Vec, from_float16, Halves)
MYLIB_LANEWISE(Halves, to_bfloat16, Vec)
MYLIB_LANEWISE(Halves, to_float16, Vec)

using mylib::if_equal;  // for single elements
MYLIB_INLINE Vec if_equal(Vec a, Vec b, Vec then, Vec otherwise) {
  return {a.x == b.x ? then.x : otherwise.x, a.y == b.y ? then.y : otherwise.y,
          a.z == b.z ? then.z : otherwise.z, a.w == b.w ? then.w : otherwise.w};
}

MYLIB_INLINE Halves narrow(Vec value, DType dtype) {
  return dtype == DType::bfloat16 ? to_bfloat16(value) : to_float16(value);
}

MYLIB_INLINE Vec widen(Halves halves, DType dtype) {
  return dtype == DType::bfloat16 ? from_bfloat16(halves) : from_float16(halves);
}

// A segment can start anywhere, and a wide access must be aligned. `index` is a multiple of
// four, so a whole block takes the same branch.
template <class Four, class One>
MYLIB_INLINE Four load_four(const void* data, int64 index) {
  const One* from = static_cast<const One*>(data) + index;
  if (uint64(data) % sizeof(Four) == 0) return *reinterpret_cast<const Four*>(from);
  return {from[0], from[1], from[2], from[3]};
}

template <class One, class Four>
MYLIB_INLINE void store_four(Four four, void* data, int64 index) {
  One* to = static_cast<One*>(data) + index;
  if (uint64(data) % sizeof(Four) == 0) {
    *reinterpret_cast<Four*>(to) = four;
  } else {
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
  }
}

struct Lanes {
  int64 index;

  MYLIB_INLINE Vec load(const void* data, DType dtype = DType::float32) const {
    if (dtype == DType::float32) return load_four<Vec, float>(data, index);
    return widen(load_four<Halves, uint16>(data, index), dtype);
  }

  MYLIB_INLINE static Vec rounded(Vec value, DType dtype) {
    return dtype == DType::float32 ? value : widen(narrow(value, dtype), dtype);
  }

  MYLIB_INLINE Vec store(Vec value, void* data, DType dtype = DType::float32) const {
    if (dtype == DType::float32) {
      store_four<float>(value, data, index);
      return value;
    }
    const Halves halves = narrow(value, dtype);
    store_four<uint16>(halves, data, index);
    return widen(halves, dtype);
  }

  MYLIB_INLINE void store_past_cache(Vec value, void* data, DType dtype) const {
    store(value, data, dtype);
  }

  // Each byte is signed. They move in pairs, as blocks of the codec are aligned no further.
  MYLIB_INLINE Bits load_bytes(const void* data) const {
    const uint16* pairs = static_cast<const uint16*>(data) + index / 2;
    const auto widened = [](int byte) MYLIB_LOOP { return uint32(static_cast<signed char>(byte)); };
    return {widened(pairs[0]), widened(pairs[0] >> 8), widened(pairs[1]), widened(pairs[1] >> 8)};
  }

  MYLIB_INLINE void store_bytes(Bits bits, void* data) const {
    uint16* pairs = static_cast<uint16*>(data) + index / 2;
    pairs[0] = uint16((bits.x & 0xff) | bits.y << 8);
    pairs[1] = uint16((bits.z & 0xff) | bits.w << 8);
  }

  MYLIB_INLINE Bits indices() const {
    const uint32 first = uint32(index);
    return {first, first + 1, first + 2, first + 3};
  }
};

template <class Body>
MYLIB_INLINE void for_each(Range range, Body body) {
  const int64 thread = threadIdx.x, rest = range.end - (range.end - range.begin) % kLanes;
  for (int64 index = range.begin + thread * kLanes; index < rest; index += kThreads * kLanes) {
    body(Lanes{index});
  }
  if (rest + thread < range.end) body(Element{rest + thread});
}

template <class Body>
MYLIB_INLINE void for_each_run(Range range, Body body) {
  const int64 first = range.begin + threadIdx.x * kLanes;
  for (int64 index = first; index < range.end; index += kThreads * kLanes) body(index, 1);
}

// The eight threads of a block of the codec call this together. The rest of their warp need not.
MYLIB_INLINE uint32 largest_in_block(Bits bits) {
  const auto larger = [](uint32 a, uint32 b) MYLIB_LOOP { return a > b ? a : b; };
  uint32 largest = larger(larger(bits.x, bits.y), larger(bits.z, bits.w));
  for (int lanes = 1; lanes < kBlock / kLanes; lanes *= 2) {
#if defined(__HIP__)
    largest = larger(largest, __shfl_xor(largest, lanes));
#else
    largest = larger(largest, __shfl_xor_sync(0xffu << (threadIdx.x & 24), largest, lanes));
#endif
  }
  return largest;
}

template <class Body>
MYLIB_INLINE void for_each_index(Range range, Body body) {
  for (int64 index = range.begin + threadIdx.x; index < range.end; index += kThreads) body(index);
}

MYLIB_INLINE double shuffle_down(double value, int lanes) {
#if defined(__HIP__)
  return __shfl_down(value, lanes);
#else
  return __shfl_down_sync(0xffffffff, value, lanes);
#endif
}

// Sums over a block, in a fixed order: no atomics, so the result is the same on every run.
class Sum {
 public:
  MYLIB_INLINE void add(double value) { own_ += value; }
  // Most GPUs are slow at doubles. The square is exact, so fusing it changes no result.
  MYLIB_INLINE void add_squares(float value) { own_ = fma(double(value), double(value), own_); }
  MYLIB_INLINE void add_squares(Vec v) {
    add_squares(v.x), add_squares(v.y), add_squares(v.z), add_squares(v.w);
  }

  // Every thread of the block must call this.
  MYLIB_INLINE void write(double* out) const {
    __shared__ double warp_sums[kThreads / kNarrowestWarp];
    const int thread = threadIdx.x, width = warpSize;
    double sum = own_;
    for (int lanes = width / 2; lanes > 0; lanes /= 2) sum += shuffle_down(sum, lanes);
    if (thread % width == 0) warp_sums[thread / width] = sum;
    __syncthreads();  // or thread 0 could read a sum before its warp has written it
    if (thread == 0) {
      for (int warp = 1; warp < kThreads / width; ++warp) sum += warp_sums[warp];
      *out = sum;
    }
    __syncthreads();  // or the block's next sum could overwrite one before thread 0 has read it
  }

 private:
  double own_ = 0;
};

}  // namespace
}  // namespace mylib

#include "kernels.h"

using namespace mylib;

#define MYLIB_ENTRY(name, Arguments)                                     \
  extern "C" __global__ void __launch_bounds__(kThreads)                 \
      mylib_##name(Arguments arguments, int64 chunks) {                  \
    for (int64 chunk = blockIdx.x; chunk < chunks; chunk += gridDim.x) { \
      process(arguments, chunk);                                         \
    }                                                                    \
  }
MYLIB_KERNELS(MYLIB_ENTRY)
