#pragma once

// PyTorch's losses, as functions and as modules.

#include <backtape/autograd/ops/reductions.h>
#include <backtape/nn/layer.h>

namespace backtape::nn {

/// What becomes of the examples' losses. BatchMean divides their sum by the size of the first axis.
enum class Reduction : std::uint8_t { None, Sum, Mean, BatchMean };

using backtape::cosine_similarity, backtape::normalize;

/// For `cross_entropy` and `nll_loss`.
struct ClassLossOptions {
  Tensor weight{};              ///< One for each class.
  int64_t ignore_index = -100;  ///< Examples with this label count for nothing.
  Reduction reduction = Reduction::Mean;
  double label_smoothing = 0;
};

/// Softmax and negative log-likelihood, for logits of [classes], [batch, classes] or [batch, classes, ...].
/// The target holds integer labels, or probabilities in the logits' shape.
Tensor cross_entropy(const Input& logits, const Tensor& target, const ClassLossOptions& options = {});
/// The same for log-probabilities.
Tensor nll_loss(const Input& log_probabilities, const Tensor& target, const ClassLossOptions& options = {});

/// For `binary_cross_entropy_with_logits`.
struct BinaryLossOptions {
  Tensor weight{};      ///< Broadcast over the elements.
  Tensor pos_weight{};  ///< Multiplies the loss of positive targets.
  Reduction reduction = Reduction::Mean;
};
/// A sigmoid and its log-likelihood, for targets from 0 to 1 in the logits' shape.
Tensor binary_cross_entropy_with_logits(const Input& logits, const Tensor& target,
                                        const BinaryLossOptions& options = {});

/// For `binary_cross_entropy`.
struct WeightedLossOptions {
  Tensor weight{};  ///< Broadcast over the elements.
  Reduction reduction = Reduction::Mean;
};
/// The same for probabilities, whose logarithms count as −100 at the least.
Tensor binary_cross_entropy(const Input& probabilities, const Tensor& target, const WeightedLossOptions& options = {});

/// For `kl_div`. BatchMean gives the divergence for each example, as it is defined.
struct KLDivOptions {
  Reduction reduction = Reduction::Mean;
  bool log_target = false;
};
/// target · (log target − log_probabilities), which is 0 where the target is.
Tensor kl_div(const Input& log_probabilities, const Tensor& target, const KLDivOptions& options = {});

/// For `mse_loss` and `l1_loss`.
struct LossOptions {
  Reduction reduction = Reduction::Mean;
};
/// The shapes must be the same: broadcasting [n, 1] against [n] is nearly always a mistake.
Tensor mse_loss(const Input& prediction, const Tensor& target, const LossOptions& options = {});
Tensor l1_loss(const Input& prediction, const Tensor& target, const LossOptions& options = {});

/// For `huber_loss`.
struct HuberOptions {
  Reduction reduction = Reduction::Mean;
  double delta = 1;  ///< Where the square gives way to a straight line.
};
/// Half the squared error where that is small, and a straight line beyond.
Tensor huber_loss(const Input& prediction, const Tensor& target, const HuberOptions& options = {});

/// For `smooth_l1_loss`.
struct SmoothL1Options {
  Reduction reduction = Reduction::Mean;
  double beta = 1;
};
/// The Huber loss with a delta of beta, divided by that.
Tensor smooth_l1_loss(const Input& prediction, const Tensor& target, const SmoothL1Options& options = {});

/// For `multi_margin_loss`.
struct MarginOptions {
  double margin = 1;
  Reduction reduction = Reduction::Mean;
};
/// The multiclass hinge loss, for scores of [batch, classes] and integer labels.
Tensor multi_margin_loss(const Input& scores, const Tensor& labels, const MarginOptions& options = {});

/// How the calling thread's last class loss counted its labels, so that `train` and `evaluate` can count alike.
struct LabelCount {
  int64_t ignore_index = ClassLossOptions().ignore_index;
  Tensor weights{};  ///< Of each label, and 0 if it is ignored. Undefined if all are 1.
};
LabelCount& last_label_count();

/// A loss with its options, as a module.
template <class Self, class Options, Tensor (*kLoss)(const Input&, const Tensor&, const Options&)>
class Loss : public BuiltInLayer<Self> {
 public:
  BACKTAPE_OUT_OF_LINE explicit Loss(const Options& options = {}) : BuiltInLayer<Self>(options), options_(options) {}
  BACKTAPE_LAYER_BASE(Loss)
  Tensor forward(const Tensor& output, const Tensor& target) const { return kLoss(output, target, options_); }

 private:
  Options options_;
};

// clang-format off
struct CrossEntropy : Loss<CrossEntropy, ClassLossOptions, cross_entropy> { using Loss::Loss; };
struct NLLLoss : Loss<NLLLoss, ClassLossOptions, nll_loss> { using Loss::Loss; };
struct BCEWithLogitsLoss : Loss<BCEWithLogitsLoss, BinaryLossOptions, binary_cross_entropy_with_logits> { using Loss::Loss; };
struct BCELoss : Loss<BCELoss, WeightedLossOptions, binary_cross_entropy> { using Loss::Loss; };
struct KLDivLoss : Loss<KLDivLoss, KLDivOptions, kl_div> { using Loss::Loss; };
struct SmoothL1Loss : Loss<SmoothL1Loss, SmoothL1Options, smooth_l1_loss> { using Loss::Loss; };
struct MSELoss : Loss<MSELoss, LossOptions, mse_loss> { using Loss::Loss; };
struct L1Loss : Loss<L1Loss, LossOptions, l1_loss> { using Loss::Loss; };
struct HuberLoss : Loss<HuberLoss, HuberOptions, huber_loss> { using Loss::Loss; };
struct MultiMarginLoss : Loss<MultiMarginLoss, MarginOptions, multi_margin_loss> { using Loss::Loss; };
// clang-format on
using CrossEntropyLoss = CrossEntropy;

}  // namespace backtape::nn
