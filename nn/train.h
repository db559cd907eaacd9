#pragma once

// The training loop.

#include <backtape/nn/optim/optimizers.h>
#include <backtape/nn/saving.h>

#include <limits>

namespace backtape::nn {

/// What a step function gives: the batch's mean loss and, for accuracy, scores of [batch, classes].
/// A single column of scores stands for class 1 where it is above 0.
struct StepResult {
  StepResult(Tensor mean_loss, Tensor class_scores = {})
      : loss(std::move(mean_loss)), scores(std::move(class_scores)) {}

  Tensor loss;
  Tensor scores;
};
/// Runs the model on a batch.
using StepFunction = std::function<StepResult(const data::Batch& batch)>;

/// Means over examples, without those whose labels the loss ignores. What was not measured is NaN.
struct Metrics {
  double loss = std::numeric_limits<double>::quiet_NaN();
  double accuracy = std::numeric_limits<double>::quiet_NaN();
};

/// One finished epoch.
struct Epoch {
  Metrics training;  ///< Over the epoch's batches, as they came.
  Metrics validation;
  double seconds = 0;  ///< Spent in training steps.
};

/// What `train` returns, and shows to `on_epoch`.
struct History {
  std::vector<Epoch> epochs;
  bool interrupted = false;  ///< A callback ended the run.
  int64_t best_epoch = -1;   ///< The index of the lowest validation loss.
};

/// What `on_step` is shown.
struct Progress {
  int64_t epoch;  ///< From 0.
  int64_t batch;  ///< How many of this epoch's are done.
  int64_t step;   ///< How many of all epochs' are done.
  double loss;    ///< Of the last batch.
};

/// How long `train` runs, and what it does between steps.
struct TrainOptions {
  int64_t epochs = 10;
  Schedule* schedule = nullptr;            ///< Stepped after each batch.
  double clip_norm = 0;                    ///< If above 0, for `clip_grad_norm_`.
  data::DataLoader* validation = nullptr;  ///< Evaluated after each epoch.
  /// If above 0: stop after this many epochs without a lower validation loss, and go back to the best
  /// weights.
  int64_t patience = 0;
  /// Callbacks return whether to go on.
  std::function<bool(const Progress&)> on_step{};
  std::function<bool(const History&)> on_epoch{};
  data::Path checkpoint{};    ///< Written after each epoch, and when a callback ends the run.
  bool resume = false;        ///< Go on from the checkpoint.
  data::Metadata settings{};  ///< Kept in the checkpoint; resuming with others is an error.
};

/// For each batch: `step`, backward and an update. It throws if the loss or the weights stop being finite.
History train(Module& model, Optimizer& optimizer, data::DataLoader& loader, const StepFunction& step,
              const TrainOptions& options = {});

/// One epoch of `step` in evaluation mode, with nothing recorded.
Metrics evaluate(Module& model, data::DataLoader& loader, const StepFunction& step);

/// Evaluation mode without recording, until the end of the scope. Then each module has its old mode back.
class [[nodiscard]] EvalGuard {
 public:
  explicit EvalGuard(Module& model);
  EvalGuard(const EvalGuard&) = delete;
  ~EvalGuard();

 private:
  NoGradGuard no_grad_;
  std::vector<std::pair<Module*, bool>> modes_;
};

}  // namespace backtape::nn
