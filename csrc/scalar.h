// Arithmetic, loads and stores for one element: what finishes every loop after its last vector.
#pragma once

#include "span.h"

namespace mylib {

#if defined(__CUDACC__) || defined(__HIP__)
MYLIB_INLINE uint32 bits_of(float value) { return __float_as_uint(value); }
MYLIB_INLINE float float_of(uint32 bits) { return __uint_as_float(bits); }
MYLIB_INLINE float root(float value) { return sqrtf(value); }
#else
MYLIB_INLINE uint32 bits_of(float value) {
  uint32 bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}
MYLIB_INLINE float float_of(uint32 bits) {
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
MYLIB_INLINE float root(float value) { return __builtin_sqrtf(value); }
#endif

MYLIB_INLINE float from_integer(uint32 bits) { return float(int(bits)); }
MYLIB_INLINE uint32 to_integer(float value) { return uint32(int(value)); }

// These three serve a CPU's vectors as well, for which `?:` chooses lane by lane.
template <class V>
MYLIB_INLINE V sign(V value) {
  const V zero{};
  return value > zero ? zero + 1 : value < zero ? zero - 1 : zero;  // 0 for a NaN, as in torch
}

template <class V>
MYLIB_INLINE V flush_subnormal(V value) {
  const V zero{}, smallest = zero + 1.17549435e-38f;
  return (value < smallest) & (value > -smallest) ? zero : value;
}

template <class V>
MYLIB_INLINE V if_equal(V first, V second, V then, V otherwise) {
  return first == second ? then : otherwise;
}

constexpr uint32 kBfloat16NaN = 0x7fc0;

MYLIB_INLINE float from_bfloat16(uint16 half) { return float_of(uint32(half) << 16); }

// To nearest, ties to even. A NaN is set apart, as the carry could turn it into a number.
MYLIB_INLINE uint16 to_bfloat16(float value) {
  const uint32 bits = bits_of(value);
  return uint16(value != value ? kBfloat16NaN : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// The GPUs' conversions need no vendor header, so neither does anything else.
#if defined(__HIP__)
MYLIB_INLINE float from_float16(uint16 half) { return __builtin_bit_cast(_Float16, half); }
MYLIB_INLINE uint16 to_float16(float value) { return __builtin_bit_cast(uint16, _Float16(value)); }
#elif defined(__CUDACC__)
MYLIB_INLINE float from_float16(uint16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}
MYLIB_INLINE uint16 to_float16(float value) {
  uint16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}
#else
// A float's exponent bias less a float16's, in place.
constexpr uint32 kRebias = (127 - 15) << 23;

MYLIB_INLINE float from_float16(uint16 half) {
  const uint32 negative = uint32(half & 0x8000) << 16, magnitude = half & 0x7fff;
  if (magnitude < 0x0400) return float_of(negative | bits_of(float(magnitude) * 0x1p-24f));
  if (magnitude >= 0x7c00) return float_of(negative | 0x7f800000 | magnitude << 13);
  return float_of(negative | ((magnitude << 13) + kRebias));
}

MYLIB_INLINE uint16 to_float16(float value) {
  const uint32 negative = bits_of(value) >> 16 & 0x8000, bits = bits_of(value) & 0x7fffffff;
  if (value != value) return 0x7e00;
  if (bits >= bits_of(65536.f)) return uint16(negative | 0x7c00);
  // Floats just above one half are as far apart as subnormal float16s, so this addition rounds.
  if (bits < bits_of(0x1p-14f)) {
    return uint16(negative | (bits_of(float_of(bits) + 0.5f) - bits_of(0.5f)));
  }
  return uint16(negative | (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13);
}
#endif

// A place in a loop. The platforms' `Lanes` are the same for a vector of elements.
struct Element {
  int64 index;

  MYLIB_INLINE float load(const void* data, DType dtype = DType::float32) const {
    if (dtype == DType::float32) return static_cast<const float*>(data)[index];
    const uint16 half = static_cast<const uint16*>(data)[index];
    return dtype == DType::bfloat16 ? from_bfloat16(half) : from_float16(half);
  }

  MYLIB_INLINE static float rounded(float value, DType dtype) {
    if (dtype == DType::float32) return value;
    return dtype == DType::bfloat16 ? from_bfloat16(to_bfloat16(value))
                                    : from_float16(to_float16(value));
  }

  // Returns the value as it was rounded.
  MYLIB_INLINE float store(float value, void* data, DType dtype = DType::float32) const {
    if (dtype == DType::float32) {
      static_cast<float*>(data)[index] = value;
    } else {
      static_cast<uint16*>(data)[index] =
          dtype == DType::bfloat16 ? to_bfloat16(value) : to_float16(value);
    }
    return load(data, dtype);
  }

  // For what won't be read again soon.
  MYLIB_INLINE void store_past_cache(float value, void* data, DType dtype) const {
    store(value, data, dtype);
  }
};

}  // namespace mylib
