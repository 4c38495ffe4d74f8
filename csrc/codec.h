// The arithmetic of the block codec and of compact master weights. mylib/ops/codec.py describes
// both, and is their reference.
//
// `V` is a float or a CPU's vector of floats, and `B` is as many 32-bit integers.
#pragma once

#include "scalar.h"

namespace mylib {

constexpr int kBlock = 32;
constexpr int kBlockBytes = kBlock + 2;  // the codes, and then a bfloat16 scale
constexpr uint32 kInfinity = 0x7f800000, kHighHalf = 0xffff0000;

template <class V>
MYLIB_INLINE V magnitude(V value) {
  return float_of(bits_of(value) & 0x7fffffffu);
}

template <class V>
MYLIB_INLINE V with_sign_of(V other, V positive) {
  return float_of(bits_of(positive) | (bits_of(other) & 0x80000000u));
}

// 32 random bits that depend only on the counter, so no element's depend on who computes them.
template <class B>
MYLIB_INLINE B noise_of(B counter) {
  counter = (counter ^ (counter >> 16)) * 0x85ebca6bu;
  counter = (counter ^ (counter >> 13)) * 0xc2b2ae35u;
  return counter ^ (counter >> 16);
}

// A code stands for (code * scale) to this power, with the code's sign.
template <int kPower>
struct Curve {
  static constexpr bool kIsSecondMoment = kPower == 4;
  static constexpr float kLevels = kIsSecondMoment ? 255 : 127;

  template <class V>
  MYLIB_INLINE static V raised(V value) {
    if constexpr (kPower >= 2) value = value * value;
    if constexpr (kPower == 4) value = value * value;
    return value;
  }

  template <class V>
  MYLIB_INLINE static V root_of(V value) {
    if constexpr (kPower == 2) return with_sign_of(value, root(magnitude(value)));
    if constexpr (kPower == 4) return root(root(magnitude(value)));
    return value;
  }

  template <class B>
  MYLIB_INLINE static auto value_of(B code, float scale) {
    const auto scaled = from_integer(kIsSecondMoment ? code & 0xffu : code) * scale;
    return kPower == 2 ? scaled * magnitude(scaled) : raised(scaled);
  }

  // Given the bits of the block's largest root. As integers they put NaN above every number.
  MYLIB_INLINE static uint16 scale_for(uint32 largest) {
    if (largest > kInfinity - !kIsSecondMoment) return kBfloat16NaN;
    constexpr uint32 kCap = uint32(127 + 127 / kPower) << 23;  // so that no code overflows
    const uint32 exact = bits_of(float_of(largest < kCap ? largest : kCap) * (1 / kLevels));
    // A new scale rounds every code afresh, and a second moment remembers that noise for a
    // thousand steps. So its scales are further apart, and seldom change.
    constexpr uint32 kDropped = kIsSecondMoment ? 0x7ffff : 0xffff, kSmallestNormal = 1 << 23;
    // The nearest scale gives the largest weight the last code, so weights that were decoded encode
    // as they were. Moments round stochastically, and need a code above their largest.
    const uint32 rounded = (exact + (kPower == 1 ? kDropped / 2 : kDropped)) & ~kDropped;
    return uint16((rounded < kSmallestNormal ? kSmallestNormal : rounded) >> 16);
  }

  // It rounds up if the value is more than `threshold` of the way to the next code's.
  template <class V>
  MYLIB_INLINE static auto code_of(V value_root, float inverse_scale, V threshold) {
    const V zero{}, last = zero + (kLevels - 1);
    const V exact = (kIsSecondMoment ? value_root : magnitude(value_root)) * inverse_scale;
    const V low = from_integer(to_integer(exact < last ? exact : last)), high = low + 1;
    const V midway = raised(low) + (raised(high) - raised(low)) * threshold;
    const V level = raised(exact) > midway ? high : low;
    // Adam divides by the second moment, so one that isn't zero must never become zero.
    if constexpr (kIsSecondMoment) return to_integer((low == zero) & (exact > zero) ? high : level);
    return to_integer(with_sign_of(value_root, level));
  }
};

using FirstMoment = Curve<2>;
using SecondMoment = Curve<4>;

// A master weight of 24 bits: a bfloat16 weight, and a signed byte that is added below its last.
template <class V, class B>
MYLIB_INLINE V corrected(V weight, B correction) {
  const B offset = correction << 8;
  // An exact tie could round to the weight's even neighbour, and not back to the weight.
  const B bits = bits_of(weight) + (offset == 0xffff8000u ? offset + 1u : offset);
  // An edit may have left a correction beside a zero or an infinity, which have no neighbours.
  return bits_of(magnitude(weight)) - 1u < kInfinity - 1 ? float_of(bits) : weight;
}

// Dropping the bits that `noise` covers then rounds without bias. A carry could undo a NaN.
template <class V, class B>
MYLIB_INLINE B dithered(V value, B noise) {
  const B nan = B{} + (kBfloat16NaN << 16);
  return bits_of(magnitude(value)) > kInfinity ? nan : bits_of(value) + noise;
}

}  // namespace mylib
