#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/nn/losses.h>

#include <algorithm>
#include <cmath>

namespace backtape::nn {
namespace {

Tensor reduced(const Tensor& losses, Reduction reduction) {
  if (reduction == Reduction::None) return losses;
  return reduction == Reduction::Sum ? sum(losses) : mean(losses);
}

/// The target in the prediction's type, once their shapes are known to agree.
Tensor matching(const Tensor& prediction, const Tensor& target) {
  detail::require_floating(prediction);
  require(prediction.shape() == target.shape(), "the prediction has the shape {}, and the target {}",
          prediction.shape(), target.shape());
  return target.to(prediction.dtype());
}

/// log p, fit to be multiplied by weights: a weight of 0 counts for nothing even if log p is −∞.
Tensor weighable(const Tensor& log_p, const Tensor& weights) {
  const Tensor is_zero = weights == 0;
  return any(is_zero).item<bool>() ? where(is_zero && log_p == -INFINITY, 0, log_p) : log_p;
}

Tensor weighted_surprise(const Tensor& log_p, const Tensor& weights) { return -weights * weighable(log_p, weights); }

bool ignores_any(const Tensor& labels, const ClassLossOptions& options) {
  const Tensor in_order = labels.contiguous();
  return std::ranges::count(in_order.span<int64_t>(), options.ignore_index) > 0;
}

Tensor with_labels(const Tensor& log_p, const Tensor& labels, const Tensor& weight, const ClassLossOptions& options) {
  const int64_t classes = log_p.size(1);
  const Tensor counted = ignores_any(labels, options) ? labels != options.ignore_index : Tensor();
  const auto if_counted = [&](const Tensor& x) { return counted.defined() ? where(counted, x, 0) : x; };
  const Tensor safe = detail::checked_indices(if_counted(labels), classes, "label");
  const Tensor shares = if_counted(index_select(weight, 0, safe));
  Tensor losses = weighted_surprise(gather(log_p, 1, safe.unsqueeze(1)).squeeze(1), shares);
  if (const double smoothing = options.label_smoothing; smoothing > 0) {
    const Tensor spread = if_counted(-matmul(weighable(log_p, weight), weight));
    losses = (1 - smoothing) * losses + smoothing / static_cast<double>(classes) * spread;
  }
  return options.reduction == Reduction::Mean ? sum(losses) / sum(shares) : reduced(losses, options.reduction);
}

/// The loss for [examples, classes].
Tensor of_rows(const Tensor& rows, const Tensor& target, bool are_logits, const ClassLossOptions& options) {
  const int64_t classes = rows.size(1);
  const bool plain =
      are_logits && target.dtype() == kInt64 && !options.weight.defined() && options.label_smoothing == 0;
  if (plain && !ignores_any(target, options)) return reduced(softmax_surprise(rows, target), options.reduction);
  const Tensor weight = options.weight.defined() ? options.weight.to(rows.dtype()) : ones({classes}, rows.dtype());
  require(weight.shape() == Shape{classes}, "{} classes have weights of shape {}", classes, weight.shape());
  const Tensor log_p = are_logits ? log_softmax(rows, 1) : rows;
  if (!is_floating(target.dtype())) return with_labels(log_p, target, weight, options);
  const double smoothing = options.label_smoothing;
  const Tensor wanted = (1 - smoothing) * target.to(rows.dtype()) + smoothing / static_cast<double>(classes);
  return reduced(sum(weighted_surprise(log_p, wanted * weight), 1), options.reduction);
}

Tensor class_loss(const Tensor& x, const Tensor& target, bool are_logits, const ClassLossOptions& options) {
  detail::require_floating(x);
  require(options.label_smoothing >= 0 && options.label_smoothing <= 1, "label smoothing must lie in [0, 1], and is {}",
          options.label_smoothing);
  require(x.dim() > 0, "scores of shape [] have no axis of classes");
  const int64_t axis = x.dim() == 1 ? 0 : 1;
  const Shape examples = x.shape().without(axis);
  const bool soft = is_floating(target.dtype());
  require(target.shape() == (soft ? x.shape() : examples) && target.dtype() != kBool,
          "scores of shape {} take integer labels of {} or float probabilities of {}, not {} {}", x.shape(), examples,
          x.shape(), target.dtype(), target.shape());
  if (x.dim() == 2) return of_rows(x, soft ? target : target.to(kInt64), are_logits, options);
  const auto as_rows = [&](const Tensor& scores) {
    return scores.permute(detail::order_with_last(x.dim(), axis)).reshape({examples.numel(), x.size(axis)});
  };
  const Tensor losses = of_rows(as_rows(x), soft ? as_rows(target) : target.to(kInt64).flatten(), are_logits, options);
  return options.reduction == Reduction::None ? losses.reshape(examples) : losses;
}

}  // namespace

Tensor cross_entropy(const Input& logits, const Tensor& target, const ClassLossOptions& options) {
  const OpScope scope("cross_entropy", logits.where);
  return class_loss(logits, target, true, options);
}

Tensor nll_loss(const Input& log_probabilities, const Tensor& target, const ClassLossOptions& options) {
  const OpScope scope("nll_loss", log_probabilities.where);
  return class_loss(log_probabilities, target, false, options);
}

Tensor binary_cross_entropy_with_logits(const Input& logits, const Tensor& target, const BinaryLossOptions& options) {
  const OpScope scope("binary_cross_entropy_with_logits", logits.where);
  const Tensor y = matching(logits, target);
  const Tensor positive = options.pos_weight.defined() ? y * options.pos_weight.to(y.dtype()).expand(y.shape()) : y;
  const Tensor losses = positive * softplus(-logits) + (1 - y) * softplus(logits);
  return reduced(options.weight.defined() ? losses * options.weight.to(y.dtype()).expand(y.shape()) : losses,
                 options.reduction);
}

Tensor mse_loss(const Input& prediction, const Tensor& target, const LossOptions& options) {
  const OpScope scope("mse_loss", prediction.where);
  return reduced(square(prediction - matching(prediction, target)), options.reduction);
}

Tensor l1_loss(const Input& prediction, const Tensor& target, const LossOptions& options) {
  const OpScope scope("l1_loss", prediction.where);
  return reduced(abs(prediction - matching(prediction, target)), options.reduction);
}

Tensor huber_loss(const Input& prediction, const Tensor& target, const HuberOptions& options) {
  const OpScope scope("huber_loss", prediction.where);
  require(options.delta > 0, "delta must be above 0, and is {}", options.delta);
  return reduced(huber(prediction - matching(prediction, target), options.delta), options.reduction);
}

Tensor multi_margin_loss(const Input& scores, const Tensor& labels, const MarginOptions& options) {
  const OpScope scope("multi_margin_loss", scores.where);
  require(scores.dim() == 2 && labels.shape() == Shape{scores.size(0)},
          "takes scores of [batch, classes] and labels of [batch], not {} and {}", scores.shape(), labels.shape());
  const Tensor column = detail::checked_indices(labels, scores.size(1), "label").unsqueeze(1);
  const Tensor shortfalls = relu(options.margin - gather(scores, 1, column) + scores);
  return reduced(mean(where(arange(scores.size(1)) == column, 0, shortfalls), 1), options.reduction);
}

}  // namespace backtape::nn
