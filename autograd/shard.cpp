#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/shard.h>

namespace backtape::detail {
namespace {

Shard& current_shard() {
  require(context.shard != nullptr, "the DataParallel under which it ran has ended");
  return *context.shard;
}

}  // namespace

Tensor sum_over_ranks(const Tensor& x) {
  Shard& shard = current_shard();
  Tensor total = shard.share > 0 ? row_major_copy(x) : zeros(x.shape(), x.dtype());
  shard.sum(total);
  total = record_builtin("sum_over_ranks", std::move(total), wrt(x, gradient_over_ranks));
  total.impl().partial = false;
  return total;
}

Tensor gradient_over_ranks(const Tensor& grad) {
  // Each rank's gradients count by its share, and what this rank passes on will be weighted again.
  const double share = current_shard().share;
  return sum_over_ranks(grad * share) * (share > 0 ? 1 / share : 0);
}

}  // namespace backtape::detail
