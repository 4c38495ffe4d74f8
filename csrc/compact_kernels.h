// The kernels that work on blocks of the codec, written once for all CPUs and GPUs.
//
// Beside what kernels.h lists, a platform defines these before it includes this file:
//   Vec, Bits                   kLanes floats, and as many 32-bit integers
//   kParts                      how many vectors of one block a thread holds
//   for_each_block(range, body) calls body(at), `at` being the Lanes of the thread's first vector
//   lanewise(function, ...)     applies one of codec.h's functions to vectors
//   largest_in_block(Bits)      the maximum over the lanes, and over the block's threads
#pragma once

#include "codec.h"
#include "update.h"

namespace mylib {
namespace {

template <class Body>
MYLIB_INLINE void for_each_part(Lanes first, Body body) {
#pragma GCC unroll 4
  for (int part = 0; part < kParts; ++part) body(Lanes{first.index + part * kLanes}, part);
}

// Passing over the earlier blocks' scales leaves an element's code at the element's own index.
MYLIB_INLINE char* codes_of(void* blocks, Lanes at) {
  return static_cast<char*>(blocks) + uint64(at.index) / kBlock * (kBlockBytes - kBlock);
}

MYLIB_INLINE uint16& scale_of(void* blocks, Lanes at) {
  char* block = static_cast<char*>(blocks) + uint64(at.index) / kBlock * kBlockBytes;
  return *reinterpret_cast<uint16*>(block + kBlock);
}

template <class Curve>
MYLIB_INLINE Vec load_encoded(Lanes at, void* blocks) {
  const float scale = mylib::from_bfloat16(scale_of(blocks, at));
  const auto decode = [&](auto code) MYLIB_LOOP { return Curve::value_of(code, scale); };
  return lanewise(decode, at.load_bytes(codes_of(blocks, at)));
}

// 16 bits of the noise, from `kShift` on, decide how each value rounds.
template <class Curve, int kShift>
MYLIB_INLINE void store_encoded(Lanes first, const Vec* values, const Bits* noise, void* blocks) {
  Vec roots[kParts];
  Bits largest{};
  const auto root_of = [](auto value) MYLIB_LOOP { return Curve::root_of(value); };
  const auto larger = [](auto most, auto value) MYLIB_LOOP {
    return bits_of(value) > most ? bits_of(value) : most;
  };
  for_each_part(first, [&](Lanes, int part) MYLIB_LOOP {
    roots[part] = lanewise(root_of, values[part]);
    largest = lanewise(larger, largest, roots[part]);
  });
  const uint16 scale = Curve::scale_for(largest_in_block(largest));
  const float inverse = 1 / mylib::from_bfloat16(scale);
  const auto encode = [&](auto value, auto value_root, auto bits) MYLIB_LOOP {
    const auto threshold = from_integer(bits >> kShift & 0xffffu) * 0x1p-16f;
    return Curve::code_of(value, value_root, inverse, threshold);
  };
  for_each_part(first, [&](Lanes at, int part) MYLIB_LOOP {
    at.store_bytes(lanewise(encode, values[part], roots[part], noise[part]), codes_of(blocks, at));
  });
  scale_of(blocks, first) = scale;
}

MYLIB_INLINE Vec load_compact_weight(Lanes at, const Span& span) {
  const Vec weight = load_weight(at, span);
  if (!span.correction) return weight;
  const auto join = [](auto high, auto low) MYLIB_LOOP { return corrected(high, low); };
  return lanewise(join, weight, at.load_bytes(span.correction));
}

MYLIB_INLINE void store_compact_weight(Lanes at, Vec weight, Bits noise, const Span& span) {
  if (!span.is_stochastic) return store_weight(at, weight, span);
  const uint32 dropped = span.correction ? 0xff : 0xffff;
  // A correction is signed, so it goes with the nearest bfloat16.
  const uint32 half = span.correction ? 0x8000 : 0;
  const auto dither = [&](auto value, auto bits) MYLIB_LOOP {
    return dithered(value, bits & dropped);
  };
  const auto high = [&](auto bits) MYLIB_LOOP { return float_of((bits + half) & kHighHalf); };
  const auto low = [](auto bits) MYLIB_LOOP { return bits >> 8; };
  const Bits bits = lanewise(dither, weight, noise);
  at.store(lanewise(high, bits), span.master, DType::bfloat16);
  if (span.correction) at.store_bytes(lanewise(low, bits), span.correction);
}

// `Update`, for spans of whole blocks whose state or master weights are compact.
template <class Rule>
struct CompactUpdate {
  Table table;
  uint32 seed;
  Rule rule;
};

template <class Rule>
MYLIB_INLINE void process(const CompactUpdate<Rule>& args, int64 chunk) {
  const Span span = args.table.spans[find_span(args.table, chunk)];
  const Rule rule = args.rule;
  const uint32 origin = args.seed + span.origin;
  const auto draw = [&](auto index) MYLIB_LOOP { return noise_of(index + origin); };
  for_each_block(elements_of(chunk, span), [&](Lanes block) MYLIB_LOOP {
    Vec first[kParts] = {}, second[kParts] = {};
    Bits noise[kParts];
    for_each_part(block, [&](Lanes at, int part) MYLIB_LOOP {
      if (span.is_encoded) {
        if (Rule::kStates > 0) first[part] = load_encoded<FirstMoment>(at, span.first_state);
        if (Rule::kStates > 1) second[part] = load_encoded<SecondMoment>(at, span.second_state);
      } else {
        load_state<Rule>(at, span, first[part], second[part]);
      }
      const Vec grad = at.load(span.grad, span.grad_dtype) * rule.grad_scale;
      const Vec weight = step(rule, load_compact_weight(at, span), grad, first[part], second[part]);
      noise[part] = lanewise(draw, at.indices());
      store_compact_weight(at, weight, noise[part], span);
      if (!span.is_encoded) store_state<Rule>(at, span, first[part], second[part]);
    });
    if (!span.is_encoded) return;
    // The three roundings share the noise, but not the bits that matter most to each.
    if (Rule::kStates > 0) store_encoded<FirstMoment, 8>(block, first, noise, span.first_state);
    if (Rule::kStates > 1) store_encoded<SecondMoment, 16>(block, second, noise, span.second_state);
  });
}

template <bool kEncodes>
struct Convert {
  void* values;
  void* blocks;
  int64 length;
  DType dtype;
  int power;
};

template <class Curve, bool kEncodes>
MYLIB_INLINE void convert(const Convert<kEncodes> args, Range range) {
  const auto to_nearest = [](auto bits) MYLIB_LOOP { return bits + 0x8000u; };
  for_each_block(range, [&](Lanes block) MYLIB_LOOP {
    Vec values[kParts];
    Bits halves[kParts];
    for_each_part(block, [&](Lanes at, int part) MYLIB_LOOP {
      if constexpr (kEncodes) {
        values[part] = at.load(args.values, args.dtype);
        halves[part] = lanewise(to_nearest, Bits{});
      } else {
        at.store(load_encoded<Curve>(at, args.blocks), args.values, args.dtype);
      }
    });
    if constexpr (kEncodes) store_encoded<Curve, 0>(block, values, halves, args.blocks);
  });
}

template <bool kEncodes>
MYLIB_INLINE void process(const Convert<kEncodes>& args, int64 chunk) {
  const Range range = elements_of(chunk, args.length);
  if (args.power == 1) convert<Curve<1>>(args, range);
  if (args.power == 2) convert<Curve<2>>(args, range);
  if (args.power == 4) convert<Curve<4>>(args, range);
}

}  // namespace
}  // namespace mylib
