#pragma once

// Learning-rate schedules, with PyTorch's names. Call `step()` after the optimizer's.
//
// Each has a factor for every step, and multiplies the rates by its change. So schedules on one optimizer
// combine, and a rate that is set by hand is where they go on from.

#include <backtape/nn/optim/optimizer.h>

namespace backtape::nn {

/// A schedule whose factor is any function of the steps taken.
class LambdaLR {
 public:
  using Curve = std::function<double(int64_t steps)>;

  /// `momentum`, if given, sets the momentum or Adam's first beta. A group that is added before step
  /// `catch_up_until` gets the whole factor; one that is added later gets only its further changes.
  LambdaLR(Optimizer& optimizer, Curve factor, Curve momentum = {}, int64_t catch_up_until = INT64_MAX);

  /// Moves on by one step.
  void step();
  /// All of a schedule's state, to save and to `seek` to. Rates that the optimizer has just loaded stay as they are.
  int64_t steps() const { return steps_; }
  void seek(int64_t steps);

 private:
  double factor_at(int64_t steps) const;
  std::shared_ptr<ParamGroups> groups() const;
  void move_to(int64_t steps);

  std::weak_ptr<ParamGroups> groups_;
  Curve curve_;
  Curve momentum_;
  int64_t catch_up_until_;
  int64_t steps_ = 0;
  double factor_ = 1;  // that the rates hold
  std::size_t groups_seen_ = 0;
  int64_t loads_at_start_ = 0;  // the optimizer's
  int64_t loads_seen_ = 0;
};
/// Every schedule is one.
using Schedule = LambdaLR;

/// Multiplies the rate by `gamma` every `step_size` steps.
Schedule StepLR(Optimizer& optimizer, Integer step_size, double gamma = 0.1);

/// The same at every step, and at each of the given steps.
Schedule ExponentialLR(Optimizer& optimizer, double gamma);
Schedule MultiStepLR(Optimizer& optimizer, std::vector<int64_t> milestones, double gamma = 0.1);

/// The two ends of a cosine schedule.
struct CosineOptions {
  double final_factor = 0;
  int64_t warmup_steps = 0;
};

/// Half a cosine from the rate down to `final_factor` times it, after a linear warm-up if one is asked for.
Schedule CosineAnnealingLR(Optimizer& optimizer, Integer total_steps, CosineOptions options = {});

/// A straight line from `start_factor` to `end_factor` times the rate.
Schedule LinearLR(Optimizer& optimizer, double start_factor = 1.0 / 3, double end_factor = 1, Integer total_steps = 5);
/// A warm-up to the rate itself. A third argument of 0 or 1 could be either, and is refused.
Schedule LinearLR(Optimizer& optimizer, double start_factor, std::integral auto total_steps) {
  require(total_steps > 1, "LinearLR: write {0}.0 for an end factor of {0}, or give the steps as a fourth argument",
          total_steps);
  return LinearLR(optimizer, start_factor, 1, total_steps);
}

/// The shape of the cycle.
struct OneCycleOptions {
  double pct_start = 0.3;         ///< The share of the steps in which the rate rises.
  double div_factor = 25;         ///< The first rate is the peak over this,
  double final_div_factor = 1e4;  ///< and the last is the first over this.
  bool cycle_momentum = true;     ///< Momentum falls from 0.95 to 0.85 and back.
};
/// Up to the optimizer's rate, which is the peak, and down again, along cosines.
Schedule OneCycleLR(Optimizer& optimizer, Integer total_steps, OneCycleOptions options = {});

/// Whether a metric is better when it is lower or higher, and whether a threshold is a share of the best or a number.
enum class PlateauMode : std::uint8_t { Min, Max };
enum class ThresholdMode : std::uint8_t { Rel, Abs };

/// PyTorch's settings and defaults for ReduceLROnPlateau.
struct PlateauOptions {
  PlateauMode mode = PlateauMode::Min;
  double factor = 0.1;
  int64_t patience = 10;    ///< Steps without progress that are borne.
  double threshold = 1e-4;  ///< What counts as progress.
  ThresholdMode threshold_mode = ThresholdMode::Rel;
  int64_t cooldown = 0;  ///< Steps after a cut that do not count.
  double min_lr = 0;
  double eps = 1e-8;  ///< A smaller cut is not made.
};

/// Cuts the rates when a metric stops improving. Step it with that metric, as in `train`'s `on_epoch`.
class ReduceLROnPlateau {
 public:
  explicit ReduceLROnPlateau(Optimizer& optimizer, PlateauOptions options = {});
  void step(double metric);

  /// What it has seen. The rates are in the optimizer's state.
  data::NamedTensors state_dict() const;
  void load_state_dict(const data::NamedTensors& saved);

 private:
  std::weak_ptr<ParamGroups> groups_;
  PlateauOptions options_;
  double best_;  // negated if higher is better
  int64_t bad_steps_ = 0;
  int64_t cooldown_left_ = 0;
};

}  // namespace backtape::nn
