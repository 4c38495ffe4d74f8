#include <immintrin.h>

#include "scalar.h"

namespace mylib {
namespace {

using Vec = __m512;
using Halves = __m256i;
using Bits = uint32 __attribute__((vector_size(64)));

MYLIB_INLINE Vec root(Vec value) { return _mm512_sqrt_ps(value); }
MYLIB_INLINE void stream(Halves* to, Halves halves) { _mm256_stream_si256(to, halves); }
MYLIB_INLINE void finish_streams() { _mm_sfence(); }

MYLIB_INLINE Vec from_float16(Halves halves) { return _mm512_cvtph_ps(halves); }
MYLIB_INLINE Halves to_float16(Vec value) {
  return _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}

MYLIB_INLINE Vec from_bfloat16(Halves halves) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}
// By hand: the instruction for this flushes subnormals, which torch keeps.
MYLIB_INLINE Halves to_bfloat16(Vec value) {
  const __m512i bits = _mm512_castps_si512(value);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  const __m512i carried = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
  const __mmask16 is_number = _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q);
  const __m512i nan = _mm512_set1_epi32(kBfloat16NaN);
  return _mm512_cvtepi32_epi16(_mm512_mask_srli_epi32(nan, is_number, carried, 16));
}

MYLIB_INLINE Bits bits_of(Vec value) { return Bits(value); }
MYLIB_INLINE Vec float_of(Bits bits) { return Vec(bits); }
MYLIB_INLINE Vec from_integer(Bits bits) { return _mm512_cvtepi32_ps(__m512i(bits)); }
MYLIB_INLINE Bits to_integer(Vec value) { return Bits(_mm512_cvttps_epi32(value)); }
MYLIB_INLINE Bits from_bytes(const signed char* from) {
  return Bits(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
MYLIB_INLINE void to_bytes(Bits bits, signed char* to) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(bits)));
}
MYLIB_INLINE uint32 largest_in_block(Bits bits) { return _mm512_reduce_max_epu32(__m512i(bits)); }

struct SquareLanes {
  __m512d low{}, high{};

  MYLIB_INLINE void add(Vec values) {
    const __m256d upper = _mm512_extractf64x4_pd(_mm512_castps_pd(values), 1);
    const __m512d first = _mm512_cvtps_pd(_mm512_castps512_ps256(values));
    const __m512d second = _mm512_cvtps_pd(_mm256_castpd_ps(upper));
    low = _mm512_fmadd_pd(first, first, low);
    high = _mm512_fmadd_pd(second, second, high);
  }
  MYLIB_INLINE double total() const { return _mm512_reduce_add_pd(low + high); }
};

}  // namespace
}  // namespace mylib

#define MYLIB_VARIANT avx512_kernels
#include "cpu/variant.h"
