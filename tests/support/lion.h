#pragma once

#include <backtape/nn.h>

namespace backtape::nn {

/// An optimizer as a user would write it, with a setting of its own.
struct Lion : Optimizer {
  explicit Lion(const Tensors& params)
      : Optimizer("lion", params, {.lr = 0.01, .momentum = 0.9, .beta2 = 0.99, .extra = {{"softness", 0.1}}}, update) {}

  static void update(Tensor& weights, const Tensor& grad, ParamState& state, const ParamGroup& group) {
    Tensor& average = state["average"];
    const Tensor direction = group.momentum * average + (1 - group.momentum) * grad;
    weights = weights - group.lr * tanh(direction / group.extra.at("softness"));
    average = group.beta2 * average + (1 - group.beta2) * grad;
  }
};

}  // namespace backtape::nn
