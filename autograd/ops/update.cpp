#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/ops/update.h>

namespace backtape {

void fused_update_(const Input& weights, const Tensor& gradient, const Tensor& first_moment,
                   const Tensor& second_moment, const UpdateOptions& options) {
  using namespace detail;
  const OpScope scope("fused_update_", weights.where);
  require(!is_wrapped(weights) && !is_wrapped(gradient) && !is_wrapped(first_moment) && !is_wrapped(second_moment),
          "a transform cannot follow it; write the update in other ops");
  const auto memory_of = [&](const Tensor& x) -> void* {
    if (!x.defined()) return nullptr;
    if (x.dtype() != weights.dtype()) require_same_floating(weights, x);
    require(x.shape() == weights.shape() &&
                (x.is_contiguous() ? weights.is_contiguous() : x.strides() == weights.strides()),
            "a {} tensor with strides {} does not fit weights of {} with {}", x.shape(), x.strides(), weights.shape(),
            weights.strides());
    return data(x);
  };
  require_floating(weights);
  require(is_dense(weights), "the {} weights have gaps or repeats in memory", weights.shape());
  const bool is_aligned = gradient.strides() == weights.strides() || gradient.shape() != weights.shape();
  const Tensor aligned = is_aligned ? gradient : allocate_as(weights, gradient.dtype());
  if (!is_aligned) copy_into(aligned, gradient);
  const kernels::Update update{memory_of(weights), memory_of(aligned), memory_of(first_moment),
                               memory_of(second_moment), options};
  using kernels::UpdateRule;
  const UpdateRule rule = !second_moment.defined() ? UpdateRule::Sgd
                          : options.divides_first  ? UpdateRule::RmsProp
                                                   : UpdateRule::Adam;
  const auto kernel = kernels::of(weights.dtype()).update[rule];
  begin_change(weights);
  parallel_for(weights.numel(), weights.numel() * (second_moment.defined() ? 3 : 1) / 2,
               [=](int64_t begin, int64_t end) { kernel(update, begin, end); });
}

}  // namespace backtape
