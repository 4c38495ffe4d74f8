#include <arm_neon.h>

#include "scalar.h"

namespace mylib {
namespace {

using Vec = float32x4_t;
using Halves = uint16x4_t;
using Bits = uint32x4_t;

MYLIB_INLINE Vec root(Vec value) { return vsqrtq_f32(value); }
// Arm's cores notice for themselves when whole lines are being overwritten.
MYLIB_INLINE void stream(Halves* to, Halves halves) {
  vst1_u16(reinterpret_cast<uint16*>(to), halves);
}
MYLIB_INLINE void finish_streams() {}

MYLIB_INLINE Vec from_float16(Halves halves) { return vcvt_f32_f16(vreinterpret_f16_u16(halves)); }
MYLIB_INLINE Halves to_float16(Vec value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }

MYLIB_INLINE Vec from_bfloat16(Halves halves) {
  return vreinterpretq_f32_u32(vshll_n_u16(halves, 16));
}
MYLIB_INLINE Halves to_bfloat16(Vec value) {
  const uint32x4_t bits = vreinterpretq_u32_f32(value);
  const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
  const Halves rounded = vaddhn_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff)));
  const Halves is_number = vmovn_u32(vceqq_f32(value, value));
  return vbsl_u16(is_number, rounded, vdup_n_u16(kBfloat16NaN));
}

MYLIB_INLINE Bits bits_of(Vec value) { return vreinterpretq_u32_f32(value); }
MYLIB_INLINE Vec float_of(Bits bits) { return vreinterpretq_f32_u32(bits); }
MYLIB_INLINE Vec from_integer(Bits bits) { return vcvtq_f32_s32(vreinterpretq_s32_u32(bits)); }
MYLIB_INLINE Bits to_integer(Vec value) { return vreinterpretq_u32_s32(vcvtq_s32_f32(value)); }
MYLIB_INLINE Bits from_bytes(const signed char* from) {
  uint32 four;
  __builtin_memcpy(&four, from, sizeof four);
  return vreinterpretq_u32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four)))));
}
MYLIB_INLINE void to_bytes(Bits bits, signed char* to) {
  const uint16x4_t halves = vmovn_u32(bits);
  const uint8x8_t bytes = vmovn_u16(vcombine_u16(halves, halves));
  __builtin_memcpy(to, &bytes, 4);
}
MYLIB_INLINE uint32 largest_in_block(Bits bits) { return vmaxvq_u32(bits); }

struct SquareLanes {
  float64x2_t low{}, high{};

  MYLIB_INLINE void add(Vec values) {
    const float64x2_t first = vcvt_f64_f32(vget_low_f32(values));
    const float64x2_t second = vcvt_high_f64_f32(values);
    low = vfmaq_f64(low, first, first);
    high = vfmaq_f64(high, second, second);
  }
  MYLIB_INLINE double total() const { return vaddvq_f64(low + high); }
};

}  // namespace
}  // namespace mylib

#define MYLIB_VARIANT neon_kernels
#include "cpu/variant.h"
