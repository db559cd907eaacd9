#pragma once

#include <functional>

namespace backtape {

class Input;
class Tensor;

/// The settings of `fused_update_`, in which m and v are the moments:
///
///     g = gradient + weight_decay · w
///     v = beta2 · v + (1 − beta2) · g²,  s = √v · second_scale + eps
///     m = beta1 · m + gradient_share · g
///     w = shrink · w − lr · m / s
struct UpdateOptions {
  double lr = 0;
  double weight_decay = 0;
  double shrink = 1;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double gradient_share = 1;
  double second_scale = 1;
  bool nesterov = false;       ///< Step by g + beta1 · m.
  bool divides_first = false;  ///< Divide g by s, and not m, as RMSprop does.
  bool may_wait = false;       ///< Within `in_one_pass`, nothing reads or changes its tensors before that ends.
};

/// One step of SGD, RMSprop or Adam in a single pass, unrecorded. Without a first moment m is g, and without a second
/// s is 1. The moments are gapless like the weights, and lie in memory as they do, as those from `zeros_like` do.
void fused_update_(const Input& weights, const Tensor& gradient, const Tensor& first_moment,
                   const Tensor& second_moment, const UpdateOptions& options);

/// Runs `updates`, and shares out all the calls of `fused_update_` in it that may wait as one loop.
void in_one_pass(const std::function<void()>& updates);

}  // namespace backtape
