// What every update does with a span: load its weights and its state, step, and store them.
#pragma once

#include "span.h"

namespace mylib {
namespace {

// Small weights may still be in the cache at the next forward pass, and a line that has just been
// read is slow to write past it.
MYLIB_INLINE bool has_cold_weights(const Span& span) {
  const bool was_read =
      span.follows_weights || span.weights == span.grad || span.weights == span.master;
  return span.length >= 16 * kChunk && !was_read;
}

// A weight that is no longer its master's rounding has been edited, and replaces the master.
template <class At>
MYLIB_INLINE auto load_weight(const At& at, const Span& span) {
  const auto master = at.load(span.master, span.master_dtype);
  if (!span.follows_weights) return master;
  const auto weight = at.load(span.weights, span.weights_dtype);
  return if_equal(at.rounded(master, span.weights_dtype), weight, master, weight);
}

template <class At, class V>
MYLIB_INLINE void store_weight(const At& at, V weight, const Span& span) {
  at.store(weight, span.master, span.master_dtype);
  if (!span.weights) return;
  if (has_cold_weights(span)) {
    at.store_past_cache(weight, span.weights, span.weights_dtype);
  } else {
    at.store(weight, span.weights, span.weights_dtype);
  }
}

template <class Rule, class At, class V>
MYLIB_INLINE void load_state(const At& at, const Span& span, V& first, V& second) {
  if (Rule::kStates > 0) first = at.load(span.first_state);
  if (Rule::kStates > 1) second = at.load(span.second_state);
}

template <class Rule, class At, class V>
MYLIB_INLINE void store_state(const At& at, const Span& span, V first, V second) {
  if (Rule::kStates > 0) at.store(first, span.first_state);
  if (Rule::kStates > 1) at.store(second, span.second_state);
}

template <class Rule, class V>
MYLIB_INLINE V step(const Rule& rule, V weight, V grad, V& first, V& second) {
  if constexpr (Rule::kStates == 2) {
    return rule(weight, grad, first, second);
  } else if constexpr (Rule::kStates == 1) {
    return rule(weight, grad, first);
  } else {
    return rule(weight, grad);
  }
}

}  // namespace
}  // namespace mylib
