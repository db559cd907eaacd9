#pragma once

// Learning-rate schedules, with PyTorch's names. Call `step()` after the optimizer's.

#include <backtape/nn/optimizers.h>

namespace backtape::nn {

/// Sets each group's rate to the rate that it began with, times a function of the steps taken.
class LambdaLR {
 public:
  using Curve = std::function<double(int64_t steps)>;

  /// `momentum`, if given, sets the momentum or Adam's first beta. The optimizer must outlive this.
  LambdaLR(Optimizer& optimizer, Curve factor, Curve momentum = {});

  /// Moves on by one step.
  void step() { seek(steps_ + 1); }
  /// All of a schedule's state, to save and to `seek` to.
  int64_t steps() const { return steps_; }
  void seek(int64_t steps);

 private:
  Optimizer* optimizer_;
  Curve factor_;
  Curve momentum_;
  std::vector<double> initial_rates_;
  int64_t steps_ = 0;
};
/// Every schedule is one.
using Schedule = LambdaLR;

/// Multiplies the rate by `gamma` every `step_size` steps.
Schedule StepLR(Optimizer& optimizer, int64_t step_size, double gamma = 0.1);

/// The two ends of a cosine schedule.
struct CosineOptions {
  double final_factor = 0;
  int64_t warmup_steps = 0;
};

/// Half a cosine from the rate down to `final_factor` times it, after a linear warm-up if one is asked for.
Schedule CosineAnnealingLR(Optimizer& optimizer, int64_t total_steps, CosineOptions options = {});

/// Warm-up: a straight line from `start_factor` times the rate to the rate itself.
Schedule LinearLR(Optimizer& optimizer, double start_factor, int64_t total_steps);

/// The shape of the cycle.
struct OneCycleOptions {
  double pct_start = 0.3;         ///< The share of the steps in which the rate rises.
  double div_factor = 25;         ///< The first rate is the peak over this,
  double final_div_factor = 1e4;  ///< and the last is the first over this.
  bool cycle_momentum = true;     ///< Momentum falls from 0.95 to 0.85 and back.
};
/// Up to the optimizer's rate, which is the peak, and down again, along cosines.
Schedule OneCycleLR(Optimizer& optimizer, int64_t total_steps, OneCycleOptions options = {});

}  // namespace backtape::nn
