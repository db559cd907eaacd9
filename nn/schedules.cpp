#include <backtape/nn/schedules.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace backtape::nn {
namespace {

/// How far `step` has come from `begin` to `end`, from 0 to 1.
double progress(int64_t step, double begin, double end) {
  return end > begin ? std::clamp((static_cast<double>(step) - begin) / (end - begin), 0.0, 1.0) : 1;
}

double along_cosine(double from, double to, double share) {
  return to + (from - to) * (1 + std::cos(std::numbers::pi * share)) / 2;
}

void require_steps(const char* name, int64_t steps) {
  require(steps > 0, "{}: the number of steps is {}", name, steps);
}

}  // namespace

LambdaLR::LambdaLR(Optimizer& optimizer, Curve factor, Curve momentum)
    : optimizer_(&optimizer), factor_(std::move(factor)), momentum_(std::move(momentum)) {
  seek(0);
}

void LambdaLR::seek(int64_t steps) {
  const double factor = factor_(steps);
  require(factor >= 0 && std::isfinite(factor), "the schedule's factor at step {} is {}", steps, factor);
  steps_ = steps;
  for (size_t i = 0; ParamGroup & group : optimizer_->param_groups()) {
    if (i == initial_rates_.size()) initial_rates_.push_back(group.lr);
    group.lr = initial_rates_[i++] * factor;
    if (momentum_) group.momentum = momentum_(steps);
  }
}

Schedule StepLR(Optimizer& optimizer, int64_t step_size, double gamma) {
  require_steps("StepLR", step_size);
  return {optimizer, [=](int64_t steps) { return std::pow(gamma, steps / step_size); }};
}

Schedule CosineAnnealingLR(Optimizer& optimizer, int64_t total_steps, CosineOptions options) {
  require_steps("CosineAnnealingLR", total_steps);
  return {optimizer, [=, warmup = static_cast<double>(options.warmup_steps)](int64_t steps) {
            if (steps < options.warmup_steps) return progress(steps + 1, 0, warmup);
            return along_cosine(1, options.final_factor, progress(steps, warmup, static_cast<double>(total_steps)));
          }};
}

Schedule LinearLR(Optimizer& optimizer, double start_factor, int64_t total_steps) {
  require_steps("LinearLR", total_steps);
  return {optimizer, [=](int64_t steps) {
            return std::lerp(start_factor, 1.0, progress(steps, 0, static_cast<double>(total_steps)));
          }};
}

Schedule OneCycleLR(Optimizer& optimizer, int64_t total_steps, OneCycleOptions options) {
  require_steps("OneCycleLR", total_steps);
  require(options.pct_start >= 0 && options.pct_start <= 1, "OneCycleLR: pct_start is {}", options.pct_start);
  const auto last = static_cast<double>(total_steps - 1);
  const double peak = options.pct_start * (last + 1) - 1;
  const auto curve = [=](double first, double middle, double final) -> Schedule::Curve {
    return [=](int64_t steps) {
      if (static_cast<double>(steps) <= peak) return along_cosine(first, middle, progress(steps, 0, peak));
      return along_cosine(middle, final, progress(steps, peak, last));
    };
  };
  const double first = 1 / options.div_factor;
  return {optimizer, curve(first, 1, first / options.final_div_factor),
          options.cycle_momentum ? curve(0.95, 0.85, 0.95) : nullptr};
}

}  // namespace backtape::nn
