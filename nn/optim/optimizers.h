#pragma once

// PyTorch's optimizers. All but Adagrad update a parameter in one fused pass.

#include <backtape/nn/optim/optimizer.h>

namespace backtape::nn {

/// PyTorch's settings and defaults for SGD.
struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};
/// Gradient descent, with optional momentum.
struct SGD : Optimizer {
  explicit SGD(const std::vector<Tensor>& params, SGDOptions options = {});
};

/// PyTorch's settings and defaults for RMSprop.
struct RMSPropOptions {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
};
/// Divides each step by the root of a running mean of squared gradients.
struct RMSProp : Optimizer {
  explicit RMSProp(const std::vector<Tensor>& params, RMSPropOptions options = {});
};
using RMSprop = RMSProp;

/// PyTorch's settings and defaults for Adam and AdamW.
struct AdamOptions {
  double lr = 1e-3;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  std::optional<double> weight_decay{};  ///< By default 0 for Adam, and 0.01 for AdamW.
};
/// RMSProp with momentum and bias correction.
struct Adam : Optimizer {
  explicit Adam(const std::vector<Tensor>& params, AdamOptions options = {});
};
/// Adam whose weight decay shrinks the weights directly.
struct AdamW : Optimizer {
  explicit AdamW(const std::vector<Tensor>& params, AdamOptions options = {});
};

/// PyTorch's settings and defaults for Adagrad.
struct AdagradOptions {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
};
/// Divides each step by the root of the sum of all squared gradients so far.
struct Adagrad : Optimizer {
  explicit Adagrad(const std::vector<Tensor>& params, AdagradOptions options = {});
};

/// "sgd", "momentum", "nesterov" (both with momentum 0.9), "rmsprop", "adam", "adamw" or "adagrad", in any letter case.
Optimizer make_optimizer(std::string_view name, const std::vector<Tensor>& params, GroupOptions options = {});

/// Scales the gradients down so that their joint 2-norm is at most `max_norm`, and returns the norm
/// that they had. If that is not finite it throws, before the gradients can reach the weights.
double clip_grad_norm_(const std::vector<Tensor>& params, double max_norm);
/// Limits each element of the gradients to ±`limit`.
void clip_grad_value_(const std::vector<Tensor>& params, double limit);
/// Whether no gradient holds NaN or an infinity.
bool grads_are_finite(const std::vector<Tensor>& params);

}  // namespace backtape::nn
