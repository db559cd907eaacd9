#pragma once

// What ops and losses must know when several processes each hold a shard of one batch.

#include <backtape/autograd/ops/random.h>

namespace backtape {

/// This process's part of the current batch. The gradients of all parts are added up, each times its `share`.
class BatchShard {
 public:
  /// Adds a contiguous float tensor up over all ranks, in place.
  virtual void sum(const Tensor& values) = 0;
  /// Makes this the thread's shard, and notes that x holds its examples.
  void mark(const Tensor& x);

  int64_t first = 0;  ///< Its examples, and the whole batch's.
  int64_t count = 1;
  int64_t whole = 1;
  double share = 1;     ///< 0 on a rank that has no examples of its own, and runs the first rank's.
  Generator generator;  ///< The same on all ranks, so that dropout draws what one process would.

 protected:
  ~BatchShard();
};

/// Whether x was computed from this process's shard of a batch.
inline bool is_sharded(const Tensor& x) { return detail::context.shard != nullptr && x.defined() && x.impl().sharded; }

/// The total of every rank's x.
Tensor sum_over_ranks(const Tensor& x);

/// The gradient of this rank's term of such a total, given its gradient of the total.
Tensor gradient_over_ranks(const Tensor& grad);

}  // namespace backtape
