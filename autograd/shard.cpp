#include <backtape/autograd/dispatch.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/shard.h>

namespace backtape {
namespace {

using namespace detail;

BatchShard& current_shard() {
  require(context.shard != nullptr, "the DataParallel under which it ran has ended");
  return *context.shard;
}

struct SumOverRanks {
  static constexpr kinds::Linear kind{"sum_over_ranks"};

  static Tensor run(const Tensor& x) {
    Tensor total = current_shard().share > 0 ? row_major_copy(x) : zeros(x.shape(), x.dtype());
    current_shard().sum(total);
    return total;
  }
  static void transpose(ReverseStep& step) { step.give(0, gradient_over_ranks(step.grad())); }
  static Values batch(const BatchStep& step) { return batch_unchanged(step); }
};

}  // namespace

BatchShard::~BatchShard() {
  if (context.shard == this) context.shard = nullptr;
}

void BatchShard::mark(const Tensor& x) {
  context.shard = this;
  x.impl().sharded = true;
}

Tensor sum_over_ranks(const Tensor& x) {
  require(!is_tracing(), "a compiled function cannot add up over ranks");
  Tensor total = dispatch(SumOverRanks{}, x);
  total.impl().sharded = false;
  return total;
}

Tensor gradient_over_ranks(const Tensor& grad) {
  // Each rank's gradients count by its share, and what this rank passes on will be weighted again.
  const double share = current_shard().share;
  return sum_over_ranks(grad * share) * (share > 0 ? 1 / share : 0);
}

}  // namespace backtape
