#pragma once

#include <backtape/nn/optim/optimizer.h>

namespace backtape::nn {

/// PyTorch's settings and defaults for LBFGS.
struct LBFGSOptions {
  double lr = 1;  ///< The first step that each line search tries.
  int64_t max_iter = 20;
  std::optional<int64_t> max_eval{};  ///< By default 1.25 times `max_iter`. A line search that has begun is finished.
  double tolerance_grad = 1e-7;
  double tolerance_change = 1e-9;
  int64_t history_size = 100;
};

/// The limited-memory quasi-Newton method, with a line search for the strong Wolfe conditions. A trial step counts as
/// too long if its loss or gradient is not finite, or if it throws a LinAlgError.
class LBFGS {
 public:
  explicit LBFGS(const std::vector<Tensor>& params, LBFGSOptions options = {});

  /// Takes up to `max_iter` steps, and returns the loss before them. The closure computes the loss, calls its
  /// `backward`, and returns it.
  Tensor step(const std::function<Tensor()>& closure);
  /// Clears the gradients, as `step` does before each call of its closure.
  void zero_grad() { holder_.zero_grad(); }

  /// The history.
  data::NamedTensors state_dict() const;
  void load_state_dict(const data::NamedTensors& saved);

 private:
  Tensor direction_for(const Tensor& gradient) const;

  Optimizer holder_;  // checks and claims the parameters
  LBFGSOptions options_;
  /// Recent moves, and the changes of the gradient over them, as float64 vectors.
  Tensors moves_;
  Tensors changes_;
};

}  // namespace backtape::nn
