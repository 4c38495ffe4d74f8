// The two element-wise passes of Muon. Between them, whole matrices are orthogonalized.
#pragma once

#include "rules/average.h"
#include "scalar.h"

namespace mylib {

// Its result is the direction to orthogonalize, and not a weight.
struct MuonMomentum {
  static constexpr int kStates = 1;

  float grad_scale;
  Average momentum;
  Average lookahead;  // Nesterov's is the momentum's own average, and the plain one keeps all

  template <class V>
  MYLIB_INLINE V operator()(V, V grad, V& momentum_buffer) const {
    momentum_buffer = flush_subnormal(momentum(momentum_buffer, grad));
    return lookahead(momentum_buffer, grad);
  }
};

struct Descent {
  static constexpr int kStates = 0;

  float grad_scale;
  float weight_kept;  // 1 - lr * decay
  float step_size;

  template <class V>
  MYLIB_INLINE V operator()(V weight, V update) const {
    return weight * weight_kept - update * step_size;
  }
};

}  // namespace mylib
