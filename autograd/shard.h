#pragma once

// What ops must know when several processes each hold a part of one batch.

#include <backtape/autograd/ops/random.h>

namespace backtape::detail {

/// This process's part of the current batch. The gradients of all parts are added up, each times its `share`.
class Shard {
 public:
  /// Adds a contiguous float tensor up over all ranks, in place.
  virtual void sum(const Tensor& values) = 0;

  int64_t first = 0;  // its examples, and the whole batch's
  int64_t count = 1;
  int64_t whole = 1;
  double share = 1;     // 0 on a rank that has no examples of its own, and runs the first rank's
  Generator generator;  // the same on all ranks, so that dropout draws what one process would

 protected:
  ~Shard() = default;
};

/// Whether x was computed from this process's part of a batch.
inline bool is_partial(const Tensor& x) { return context.shard != nullptr && x.defined() && x.impl().partial; }

/// For an op that is not recorded by `input`: notes that the result was computed from it.
inline Tensor computed_from(const Tensor& input, Tensor result) {
  if (is_partial(input)) result.impl().partial = true;
  return result;
}

/// The total of every part's x.
Tensor sum_over_ranks(const Tensor& x);

/// The gradient of this part's term of such a total, given this rank's gradient of the total.
Tensor gradient_over_ranks(const Tensor& grad);

}  // namespace backtape::detail
