// Every kernel, written once for all CPUs and GPUs: a struct of arguments, which
// mylib/ops/native.py packs, and a `process` that does one chunk of the work.
//
// A platform defines these before it includes this file:
//   for_each(range, body)        calls body(at), `at` being an Element or the platform's Lanes
//   for_each_index(range, body)  calls body(index)
//   Sum                          add(double), add_squares(float or vector), write(double*)
//
// Kernels are built without fast-math or fused multiply-add. An element's update is then the same
// to the bit in every variant, and wherever a shard's boundary falls.
#pragma once

#include "compact_kernels.h"
#include "rules/adagrad.h"
#include "rules/adam.h"
#include "rules/lamb.h"
#include "rules/lion.h"
#include "rules/muon.h"
#include "update.h"

// X(name, arguments)
#define MYLIB_KERNELS(X)                       \
  X(adam, Update<Adam>)                        \
  X(lion, Update<Lion>)                        \
  X(adagrad, Update<Adagrad>)                  \
  X(muon, Update<MuonMomentum>)                \
  X(descent, Update<Descent>)                  \
  X(compact_adam, CompactUpdate<Adam>)         \
  X(compact_lion, CompactUpdate<Lion>)         \
  X(compact_muon, CompactUpdate<MuonMomentum>) \
  X(compact_descent, CompactUpdate<Descent>)   \
  X(encode, Convert<true>)                     \
  X(decode, Convert<false>)                    \
  X(lamb_moments, LambMoments)                 \
  X(lamb_totals, SpanTotals<2>)                \
  X(lamb_apply, LambApply)                     \
  X(reduce, Reduce)                            \
  X(sum_of_squares, SumOfSquares)              \
  X(span_totals, SpanTotals<1>)                \
  X(total, Total)

namespace mylib {
namespace {

template <class Rule>
struct Update {
  Table table;
  Rule rule;
};

template <class Rule>
MYLIB_INLINE void process(const Update<Rule>& args, int64 chunk) {
  // Copies, here and below, as no store in the loop can alias them.
  const Span span = args.table.spans[find_span(args.table, chunk)];
  const Rule rule = args.rule;
  for_each(elements_of(chunk, span), [&](auto at) MYLIB_LOOP {
    const auto grad = at.load(span.grad, span.grad_dtype) * rule.grad_scale;
    decltype(at.load(nullptr)) first{}, second{};
    load_state<Rule>(at, span, first, second);
    const auto weight = step(rule, load_weight(at, span), grad, first, second);
    store_state<Rule>(at, span, first, second);
    store_weight(at, weight, span);
  });
}

struct LambMoments {
  Table table;
  double* partials;  // [chunks, 2]
  Lamb rule;
};

MYLIB_INLINE void process(const LambMoments& args, int64 chunk) {
  const Span span = args.table.spans[find_span(args.table, chunk)];
  const Lamb rule = args.rule;
  Sum weights, directions;
  for_each(elements_of(chunk, span), [&](auto at) MYLIB_LOOP {
    auto exp_avg = at.load(span.first_state);
    auto exp_avg_sq = at.load(span.second_state);
    const auto weight = load_weight(at, span);
    rule.advance(at.load(span.grad, span.grad_dtype) * rule.grad_scale, exp_avg, exp_avg_sq);
    at.store(exp_avg, span.first_state);
    at.store(exp_avg_sq, span.second_state);
    weights.add_squares(weight);
    directions.add_squares(rule.direction(weight, exp_avg, exp_avg_sq));
  });
  weights.write(args.partials + 2 * chunk);
  directions.write(args.partials + 2 * chunk + 1);
}

// Adds up each span's partial sums. Its unit of work is a span, not a chunk.
template <int kSums>
struct SpanTotals {
  Table table;
  const double* partials;  // [chunks, kSums]
  double* totals;          // [spans, kSums]
};

template <int kSums>
MYLIB_INLINE void process(const SpanTotals<kSums>& args, int64 row) {
  for (int column = 0; column < kSums; ++column) {
    Sum sum;
    for_each_index(chunks_of(args.table.spans[row]), [&](int64 chunk) MYLIB_LOOP {
      sum.add(args.partials[kSums * chunk + column]);
    });
    sum.write(args.totals + kSums * row + column);
  }
}

struct LambApply {
  Table table;
  const float* ratios;  // [spans]
  Lamb rule;
};

MYLIB_INLINE void process(const LambApply& args, int64 chunk) {
  const int64 row = find_span(args.table, chunk);
  const Span span = args.table.spans[row];
  const Lamb rule = args.rule;
  const float step_size = args.ratios[row] * rule.step_size;
  for_each(elements_of(chunk, span), [&](auto at) MYLIB_LOOP {
    const auto weight = load_weight(at, span);
    const auto direction =
        rule.direction(weight, at.load(span.first_state), at.load(span.second_state));
    store_weight(at, weight - direction * step_size, span);
  });
}

struct Reduce {
  const void* first;  // apart, so that a GPU needs no table uploaded for a single source
  const void* const* others;
  int64 count;  // of the others
  void* out;
  int64 length;
  double* partials;  // [chunks], or null
  DType source_dtype, out_dtype;
  int accumulate;
  float scale;
};

MYLIB_INLINE void process(const Reduce& shared, int64 chunk) {
  const Reduce args = shared;
  Sum squares;
  for_each(elements_of(chunk, args.length), [&](auto at) MYLIB_LOOP {
    auto sum = at.load(args.first, args.source_dtype);
    for (int64 other = 0; other < args.count; ++other) {
      sum = sum + at.load(args.others[other], args.source_dtype);
    }
    sum = sum * args.scale;
    if (args.accumulate) sum = sum + at.load(args.out, args.out_dtype);
    const auto stored = at.store(sum, args.out, args.out_dtype);
    if (args.partials) squares.add_squares(stored);  // It is the rounded value that can overflow.
  });
  if (args.partials) squares.write(args.partials + chunk);
}

// Of the spans' gradients. A float's square is exact in a double, and can't overflow it.
struct SumOfSquares {
  Table table;
  double* partials;  // [chunks]
};

MYLIB_INLINE void process(const SumOfSquares& args, int64 chunk) {
  const Span span = args.table.spans[find_span(args.table, chunk)];
  Sum squares;
  for_each(elements_of(chunk, span), [&](auto at) MYLIB_LOOP {
    squares.add_squares(at.load(span.grad, span.grad_dtype));
  });
  squares.write(args.partials + chunk);
}

// One unit of work.
struct Total {
  const double* partials;
  int64 count;
  double* out;
};

MYLIB_INLINE void process(const Total& args, int64) {
  Sum sum;
  for_each_index({0, args.count}, [&](int64 chunk) MYLIB_LOOP { sum.add(args.partials[chunk]); });
  sum.write(args.out);
}

}  // namespace
}  // namespace mylib
