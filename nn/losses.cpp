#include <backtape/autograd/ops.h>
#include <backtape/autograd/shard.h>
#include <backtape/autograd/transforms/watched.h>
#include <backtape/nn/losses.h>

#include <algorithm>
#include <cmath>

namespace backtape::nn {
namespace {

void require_floats(const Tensor& x) {
  require(is_floating(x.dtype()), "needs a float tensor, and got {} {}; convert it with to()", x.dtype(), x.shape());
}

/// A mean divides by the total of the `weights`, if they are given. Both are over the whole batch, also if
/// several processes divide it.
Tensor reduced(const Tensor& losses, Reduction reduction, const Tensor& weights = {}) {
  if (reduction == Reduction::None) return losses;
  if (reduction == Reduction::BatchMean)
    return reduced(losses.dim() > 1 ? sum(losses.flatten(1), 1) : losses, Reduction::Mean);
  const bool is_divided = is_sharded(losses) && losses.requires_grad();
  if (!is_divided && (reduction == Reduction::Sum || !weights.defined())) {
    return reduction == Reduction::Sum ? sum(losses) : mean(losses);
  }
  Tensor totals = stack({sum(losses), weights.defined() ? sum(weights) : full({}, losses.numel(), losses.dtype())});
  if (is_divided) totals = sum_over_ranks(totals);
  if (reduction == Reduction::Sum) return totals[0];
  // The mean of nothing is NaN, as in PyTorch, but has no slope.
  const Tensor is_empty = totals[1] == 0;
  return where(is_empty, NAN, totals[0] / where(is_empty, 1, totals[1]));
}

bool is_known_finite(const Tensor& x) { return !is_transforming() && all_finite(x); }

/// The target in the prediction's type, once their shapes are known to agree.
Tensor matching(const Tensor& prediction, const Tensor& target) {
  require_floats(prediction);
  require(prediction.shape() == target.shape(), "the prediction has the shape {}, and the target {}",
          prediction.shape(), target.shape());
  return target.to(prediction.dtype());
}

/// log p, fit to be multiplied by weights: a weight of 0 counts for nothing even if log p is −∞.
Tensor weighable(const Tensor& log_p, const Tensor& weights) {
  const Tensor is_zero = weights == 0;
  return is_transforming() || any(is_zero).item<bool>() ? where(is_zero && log_p == -INFINITY, 0, log_p) : log_p;
}

/// −weights · log p.
Tensor weighted_nll(const Tensor& log_p, const Tensor& weights) { return -weights * weighable(log_p, weights); }

/// Which labels count; undefined if all do.
Tensor counted_in(const Tensor& labels, int64_t ignore_index) {
  const Tensor in_order = labels.contiguous();
  return is_transforming() || std::ranges::count(in_order.span<int64_t>(), ignore_index) > 0 ? labels != ignore_index
                                                                                             : Tensor();
}

Tensor class_weights(const Tensor& rows, const ClassLossOptions& options) {
  const Shape classes = {rows.size(1)};
  if (!options.weight.defined()) return ones(classes, rows.dtype());
  require(options.weight.shape() == classes, "{} classes have weights of shape {}", classes[0], options.weight.shape());
  return options.weight.to(rows.dtype());
}

Tensor with_labels(const Tensor& scores, const Tensor& labels, bool are_logits, const ClassLossOptions& options) {
  repeat_in_compiled_calls([ignored = options.ignore_index] { last_label_count() = {ignored}; });
  const bool is_plain = are_logits && !options.weight.defined() && options.label_smoothing == 0;
  const Tensor counted = counted_in(labels, options.ignore_index);
  if (is_plain && !counted.defined()) return reduced(softmax_cross_entropy(scores, labels), options.reduction);

  const auto if_counted = [&](const Tensor& x) { return counted.defined() ? where(counted, x, 0) : x; };
  // A gradient of 0 does not cancel NaN, so an ignored row must not hold any.
  const Tensor rows = !counted.defined() || is_known_finite(scores) ? scores : where(counted.unsqueeze(1), scores, 0);
  const Tensor weight = class_weights(rows, options);
  const Tensor safe = is_plain ? if_counted(labels) : checked_indices(if_counted(labels), rows.size(1), "label");
  const Tensor shares = is_plain ? counted.to(rows.dtype()) : if_counted(index_select(weight, 0, safe));
  if (shares.numel() > 0 && !is_transforming()) last_label_count().weights = shares.detach();
  if (is_plain) return reduced(if_counted(softmax_cross_entropy(rows, safe)), options.reduction, shares);

  const Tensor log_p = are_logits ? log_softmax(rows, 1) : rows;
  Tensor losses = weighted_nll(gather(log_p, 1, safe.unsqueeze(1)).squeeze(1), shares);
  if (const double smoothing = options.label_smoothing; smoothing > 0) {
    const Tensor spread = if_counted(-matmul(weighable(log_p, weight), weight));
    losses = (1 - smoothing) * losses + smoothing / static_cast<double>(rows.size(1)) * spread;
  }
  return reduced(losses, options.reduction, shares);
}

/// The loss for [examples, classes].
Tensor of_rows(const Tensor& rows, const Tensor& target, bool are_logits, const ClassLossOptions& options) {
  if (!is_floating(target.dtype())) return with_labels(rows, target, are_logits, options);
  const double smoothing = options.label_smoothing;
  const Tensor wanted = (1 - smoothing) * target.to(rows.dtype()) + smoothing / static_cast<double>(rows.size(1));
  const Tensor log_p = are_logits ? log_softmax(rows, 1) : rows;
  return reduced(sum(weighted_nll(log_p, wanted * class_weights(rows, options)), 1), options.reduction);
}

Tensor class_loss(const Tensor& x, const Tensor& target, bool are_logits, const ClassLossOptions& options) {
  require_floats(x);
  require(options.label_smoothing >= 0 && options.label_smoothing <= 1, "label smoothing must lie in [0, 1], and is {}",
          options.label_smoothing);
  require(x.dim() > 0, "scores of shape [] have no axis of classes");
  require(options.reduction != Reduction::BatchMean, "a class loss has no BatchMean; use Mean");
  const int64_t axis = x.dim() == 1 ? 0 : 1;
  const Shape examples = x.shape().without(axis);
  const bool soft = is_floating(target.dtype());
  require(target.shape() == (soft ? x.shape() : examples) && target.dtype() != kBool,
          "scores of shape {} take integer labels of {} or float probabilities of {}, not {} {}", x.shape(), examples,
          x.shape(), target.dtype(), target.shape());
  if (x.dim() == 2) return of_rows(x, soft ? target : target.to(kInt64), are_logits, options);
  const auto as_rows = [&](const Tensor& scores) {
    Shape classes_last = Shape::filled(x.dim(), axis);
    for (int64_t i = 0; i < x.dim() - 1; ++i) classes_last[i] = i < axis ? i : i + 1;
    return scores.permute(classes_last).reshape({examples.numel(), x.size(axis)});
  };
  const Tensor losses = of_rows(as_rows(x), soft ? as_rows(target) : target.to(kInt64).flatten(), are_logits, options);
  return options.reduction == Reduction::None ? losses.reshape(examples) : losses;
}

}  // namespace

LabelCount& last_label_count() {
  static thread_local LabelCount count;
  return count;
}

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
  const auto times = [are_finite = is_known_finite(logits)](const Tensor& weights, const Tensor& losses) {
    return are_finite ? weights * losses : weighted_nll(-losses, weights);
  };
  const Tensor losses = times(positive, softplus(-logits)) + times(1 - y, softplus(logits));
  return reduced(options.weight.defined() ? times(options.weight.to(y.dtype()).expand(y.shape()), losses) : losses,
                 options.reduction);
}

Tensor binary_cross_entropy(const Input& probabilities, const Tensor& target, const WeightedLossOptions& options) {
  const OpScope scope("binary_cross_entropy", probabilities.where);
  const Tensor y = matching(probabilities, target);
  const Tensor& p = probabilities;
  Tensor log_p = log(p);
  Tensor log_rest = log1p(-p);
  if (!is_known_finite(log_p + log_rest)) {
    check_all(p >= 0 && p <= 1, "a probability is outside [0, 1]; for logits, use binary_cross_entropy_with_logits");
    log_p = where(p == 0, -100, log(where(p == 0, 1, p)));
    log_rest = where(p == 1, -100, log1p(where(p == 1, 0, -p)));
  }
  if (p.dtype() == kFloat64) log_p = clamp(log_p, -100);  // no ordinary float32 is so small
  const Tensor losses = (y - 1) * log_rest - y * log_p;
  return reduced(options.weight.defined() ? options.weight.to(y.dtype()).expand(y.shape()) * losses : losses,
                 options.reduction);
}

Tensor kl_div(const Input& log_probabilities, const Tensor& target, const KLDivOptions& options) {
  const OpScope scope("kl_div", log_probabilities.where);
  const Tensor given = matching(log_probabilities, target);
  const Tensor p = options.log_target ? exp(given) : given;
  Tensor ratios = (options.log_target ? given : log(given)) - log_probabilities;
  if (!is_known_finite(ratios))
    ratios = where(p == 0, 0, (options.log_target ? given : log(where(p == 0, 1, p))) - log_probabilities);
  return reduced(p * std::move(ratios), options.reduction);
}

Tensor smooth_l1_loss(const Input& prediction, const Tensor& target, const SmoothL1Options& options) {
  const OpScope scope("smooth_l1_loss", prediction.where);
  require(options.beta >= 0, "beta must not be negative, and is {}", options.beta);
  if (options.beta == 0) return l1_loss(prediction, target, {options.reduction});
  return huber_loss(prediction, target, {options.reduction, options.beta}) / options.beta;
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
  const Tensor column = checked_indices(labels, scores.size(1), "label").unsqueeze(1);
  const Tensor shortfalls = relu(options.margin - gather(scores, 1, column) + scores);
  return reduced(mean(where(arange(scores.size(1)) == column, 0, shortfalls), 1), options.reduction);
}

}  // namespace backtape::nn
