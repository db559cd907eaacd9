#include <backtape/autograd/ops.h>
#include <backtape/nn/optim/optimizers.h>

#include <algorithm>
#include <cmath>

namespace backtape::nn {

double clip_grad_norm_(const std::vector<Tensor>& params, double max_norm) {
  require(max_norm > 0, "clip_grad_norm_: the limit must be above 0, and is {}", max_norm);
  double length = 0;
  for (const Tensor& parameter : params) {
    if (!parameter.grad().defined()) continue;
    const double quick = norm(parameter.grad()).item();
    // The norm of a large but finite float32 gradient can overflow, and it is the very one to clip.
    length = std::hypot(length, std::isinf(quick) ? norm(parameter.grad().to(kFloat64)).item() : quick);
  }
  require(std::isfinite(length), "clip_grad_norm_: the gradients' norm is {}; an AnomalyGuard finds the op at fault",
          length);
  const double factor = max_norm / (length + 1e-6);
  for (const Tensor& parameter : params) {
    if (Tensor gradient = parameter.grad(); gradient.defined() && factor < 1) gradient *= factor;
  }
  return length;
}

void clip_grad_value_(const std::vector<Tensor>& params, double limit) {
  for (const Tensor& parameter : params) {
    if (parameter.grad().defined()) parameter.set_grad(clamp(parameter.grad(), -limit, limit));
  }
}

bool grads_are_finite(const std::vector<Tensor>& params) {
  return std::ranges::all_of(
      params, [](const Tensor& parameter) { return !parameter.grad().defined() || all_finite(parameter.grad()); });
}

}  // namespace backtape::nn
