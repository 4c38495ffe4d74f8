// The kernels that work on blocks of the codec, written once for all CPUs and GPUs.
//
// Beside what kernels.h lists, a platform defines these before it includes this file:
//   Vec, Bits                   kLanes floats, and as many 32-bit integers
//   kParts                      how many vectors of one block a thread holds
//   kMostBlocks                 how many blocks it works on at once
//   for_each_run(range, body)   calls body(index, blocks), with the index of the thread's first lane
//   lanewise(function, ...)     applies one of codec.h's functions to vectors
//   largest_in_block(Bits)      the maximum over the lanes, and over the block's threads
#pragma once

#include "codec.h"
#include "update.h"

namespace mylib {
namespace {

constexpr int kMostVectors = kMostBlocks * kParts;

// A few blocks. Each phase goes through all of them before the next begins, as one block's phases
// are a single chain of dependent instructions, in which a CPU would mostly wait.
struct Run {
  int64 index;
  uint32 blocks;

  MYLIB_INLINE Lanes lanes(uint32 vector) const { return {index + vector * kLanes}; }

  template <class Body>
  MYLIB_INLINE void for_each_vector(Body body) const {
    for (uint32 vector = 0; vector < blocks * kParts; ++vector) body(lanes(vector), vector);
  }
};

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

template <class Curve>
MYLIB_INLINE Vec roots_of(Vec values) {
  return lanewise([](auto value) MYLIB_LOOP { return Curve::root_of(value); }, values);
}

// 16 bits of the noise, from `kShift` on, decide how each value rounds.
template <class Curve, int kShift>
MYLIB_INLINE void store_encoded(Run run, const Vec* roots, const Bits* noise, void* blocks) {
  float inverses[kMostBlocks];
  const auto larger = [](auto most, auto value) MYLIB_LOOP {
    const auto bits = bits_of(magnitude(value));
    return bits > most ? bits : most;
  };
  for (uint32 block = 0; block < run.blocks; ++block) {
    Bits largest{};
    for (int part = 0; part < kParts; ++part) {
      largest = lanewise(larger, largest, roots[block * kParts + part]);
    }
    const uint16 scale = Curve::scale_for(largest_in_block(largest));
    scale_of(blocks, run.lanes(block * kParts)) = scale;
    inverses[block] = 1 / mylib::from_bfloat16(scale);
  }

  run.for_each_vector([&](Lanes at, uint32 i) MYLIB_LOOP {
    const auto encode = [&](auto value_root, auto bits) MYLIB_LOOP {
      const auto threshold = from_integer(bits >> kShift & 0xffffu) * 0x1p-16f;
      return Curve::code_of(value_root, inverses[i / kParts], threshold);
    };
    at.store_bytes(lanewise(encode, roots[i], noise[i]), codes_of(blocks, at));
  });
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
  for_each_run(elements_of(chunk, span), [&](int64 index, uint32 blocks) MYLIB_LOOP {
    const Run run{index, blocks};
    Vec weights[kMostVectors], first[kMostVectors], second[kMostVectors];
    Bits noise[kMostVectors];
    run.for_each_vector([&](Lanes at, uint32 i) MYLIB_LOOP {
      if (span.is_encoded) {
        if (Rule::kStates > 0) first[i] = load_encoded<FirstMoment>(at, span.first_state);
        if (Rule::kStates > 1) second[i] = load_encoded<SecondMoment>(at, span.second_state);
      } else {
        load_state<Rule>(at, span, first[i], second[i]);
      }
      const Vec grad = at.load(span.grad, span.grad_dtype) * rule.grad_scale;
      weights[i] = step(rule, load_compact_weight(at, span), grad, first[i], second[i]);
    });
    // The slow roots go beside the integer work, which a CPU does on other units meanwhile.
    run.for_each_vector([&](Lanes at, uint32 i) MYLIB_LOOP {
      noise[i] = lanewise(draw, at.indices());
      store_compact_weight(at, weights[i], noise[i], span);
      if (!span.is_encoded) return store_state<Rule>(at, span, first[i], second[i]);
      if (Rule::kStates > 0) first[i] = roots_of<FirstMoment>(first[i]);
      if (Rule::kStates > 1) second[i] = roots_of<SecondMoment>(second[i]);
    });
    if (!span.is_encoded) return;
    // The three roundings share the noise, but not the bits that matter most to each.
    if (Rule::kStates > 0) store_encoded<FirstMoment, 8>(run, first, noise, span.first_state);
    if (Rule::kStates > 1) store_encoded<SecondMoment, 16>(run, second, noise, span.second_state);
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
  for_each_run(range, [&](int64 index, uint32 blocks) MYLIB_LOOP {
    const Run run{index, blocks};
    Vec roots[kMostVectors];
    Bits halves[kMostVectors];
    run.for_each_vector([&](Lanes at, uint32 i) MYLIB_LOOP {
      if constexpr (kEncodes) {
        roots[i] = roots_of<Curve>(at.load(args.values, args.dtype));
        halves[i] = lanewise(to_nearest, Bits{});
      } else {
        at.store(load_encoded<Curve>(at, args.blocks), args.values, args.dtype);
      }
    });
    if constexpr (kEncodes) store_encoded<Curve, 0>(run, roots, halves, args.blocks);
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
