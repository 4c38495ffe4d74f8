#include <immintrin.h>

#include "scalar.h"

namespace mylib {
namespace {

using Vec = __m256;
using Halves = __m128i;
using Bits = uint32 __attribute__((vector_size(32)));

MYLIB_INLINE Vec root(Vec value) { return _mm256_sqrt_ps(value); }
MYLIB_INLINE void stream(Halves* to, Halves halves) { _mm_stream_si128(to, halves); }
MYLIB_INLINE void finish_streams() { _mm_sfence(); }

MYLIB_INLINE Vec from_float16(Halves halves) { return _mm256_cvtph_ps(halves); }
MYLIB_INLINE Halves to_float16(Vec value) {
  return _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}

MYLIB_INLINE Vec from_bfloat16(Halves halves) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}
MYLIB_INLINE Halves to_bfloat16(Vec value) {
  const __m256i bits = _mm256_castps_si256(value);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i carried = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
  const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
  const __m256i wide =
      _mm256_blendv_epi8(_mm256_srli_epi32(carried, 16), _mm256_set1_epi32(kBfloat16NaN), is_nan);
  return _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}

MYLIB_INLINE Bits bits_of(Vec value) { return Bits(value); }
MYLIB_INLINE Vec float_of(Bits bits) { return Vec(bits); }
MYLIB_INLINE Vec from_integer(Bits bits) { return _mm256_cvtepi32_ps(__m256i(bits)); }
MYLIB_INLINE Bits to_integer(Vec value) { return Bits(_mm256_cvttps_epi32(value)); }
MYLIB_INLINE Bits from_bytes(const signed char* from) {
  return Bits(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}
MYLIB_INLINE void to_bytes(Bits bits, signed char* to) {
  // A shuffle stays within each half of the vector, and takes the low byte of its four lanes.
  const __m256i low = _mm256_shuffle_epi8(__m256i(bits), _mm256_set1_epi32(0x0c080400));
  const __m128i both =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), both);
}
MYLIB_INLINE uint32 largest_in_block(Bits bits) {
  const __m256i all = __m256i(bits);
  const __m128i four = _mm_max_epu32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  const __m128i two = _mm_max_epu32(four, _mm_srli_si128(four, 8));
  return _mm_cvtsi128_si32(_mm_max_epu32(two, _mm_srli_si128(two, 4)));
}

struct SquareLanes {
  __m256d low{}, high{};

  MYLIB_INLINE void add(Vec values) {
    const __m256d first = _mm256_cvtps_pd(_mm256_castps256_ps128(values));
    const __m256d second = _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1));
    low = _mm256_fmadd_pd(first, first, low);
    high = _mm256_fmadd_pd(second, second, high);
  }
  MYLIB_INLINE double total() const {
    const __m256d both = low + high;
    return (both[0] + both[1]) + (both[2] + both[3]);
  }
};

}  // namespace
}  // namespace mylib

#define MYLIB_VARIANT avx2_kernels
#include "cpu/variant.h"
