#include <backtape/autograd/ops/factories.h>
#include <backtape/nn/optim/schedules.h>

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

std::shared_ptr<ParamGroups> living(const std::weak_ptr<ParamGroups>& weak) {
  std::shared_ptr<ParamGroups> groups = weak.lock();
  require(groups != nullptr, "the schedule's optimizer has been destroyed or replaced");
  return groups;
}

void require_steps(const char* name, int64_t steps) {
  require(steps > 0, "{}: the number of steps is {}", name, steps);
}

}  // namespace

LambdaLR::LambdaLR(Optimizer& optimizer, Curve factor, Curve momentum, int64_t catch_up_until)
    : groups_(optimizer.groups_),
      curve_(std::move(factor)),
      momentum_(std::move(momentum)),
      catch_up_until_(catch_up_until),
      loads_at_start_(optimizer.groups().loads) {
  move_to(0);
}

std::shared_ptr<ParamGroups> LambdaLR::groups() const { return living(groups_); }

double LambdaLR::factor_at(int64_t steps) const {
  const double factor = curve_(steps);
  require(factor >= 0 && std::isfinite(factor), "the schedule's factor at step {} is {}", steps, factor);
  return factor;
}

void LambdaLR::move_to(int64_t steps) {
  const auto all = groups();
  const double factor = factor_at(steps);
  for (size_t i = 0; i < all->list.size(); ++i) {
    all->rescale(i, i >= groups_seen_ && steps_ < catch_up_until_ ? 1 : factor_, factor);
    if (momentum_) all->list[i].momentum = momentum_(steps);
  }
  steps_ = steps;
  factor_ = factor;
  groups_seen_ = all->list.size();
}

void LambdaLR::step() {
  move_to(steps_ + 1);
  loads_seen_ = groups()->loads;
}

void LambdaLR::seek(int64_t steps) {
  if (const auto all = groups(); std::exchange(loads_seen_, all->loads) != all->loads) {
    // The loaded rates hold the factor of that step, and the first one too if this schedule was made after them.
    for (size_t i = 0; loads_at_start_ == all->loads && i < groups_seen_; ++i) all->rescale(i, factor_, 1);
    factor_ = factor_at(steps);
    groups_seen_ = all->list.size();
  }
  move_to(steps);
}

Schedule StepLR(Optimizer& optimizer, Integer step_size, double gamma) {
  require_steps("StepLR", step_size);
  return {optimizer, [=](int64_t steps) { return std::pow(gamma, steps / step_size); }, {}, 0};
}

Schedule ExponentialLR(Optimizer& optimizer, double gamma) { return StepLR(optimizer, 1, gamma); }

Schedule MultiStepLR(Optimizer& optimizer, std::vector<int64_t> milestones, double gamma) {
  const auto curve = [gamma, milestones = std::move(milestones)](int64_t steps) {
    return std::pow(gamma, std::ranges::count_if(milestones, [&](int64_t milestone) { return milestone <= steps; }));
  };
  return {optimizer, curve, {}, 0};
}

Schedule CosineAnnealingLR(Optimizer& optimizer, Integer total_steps, CosineOptions options) {
  require_steps("CosineAnnealingLR", total_steps);
  const auto curve = [=, warmup = static_cast<double>(options.warmup_steps)](int64_t steps) {
    if (steps < options.warmup_steps) return progress(steps + 1, 0, warmup);
    return along_cosine(1, options.final_factor, progress(steps, warmup, static_cast<double>(total_steps)));
  };
  return {optimizer, curve, {}, options.warmup_steps};
}

Schedule LinearLR(Optimizer& optimizer, double start_factor, double end_factor, Integer total_steps) {
  require_steps("LinearLR", total_steps);
  const auto curve = [=](int64_t steps) {
    return std::lerp(start_factor, end_factor, progress(steps, 0, static_cast<double>(total_steps)));
  };
  return {optimizer, curve, {}, 0};
}

Schedule OneCycleLR(Optimizer& optimizer, Integer total_steps, OneCycleOptions options) {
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

ReduceLROnPlateau::ReduceLROnPlateau(Optimizer& optimizer, PlateauOptions options)
    : groups_(optimizer.groups_), options_(options), best_(INFINITY) {
  require(options.factor > 0 && options.factor < 1, "ReduceLROnPlateau: the factor must lie between 0 and 1, and is {}",
          options.factor);
}

void ReduceLROnPlateau::step(double metric) {
  const auto groups = living(groups_);
  const double value = options_.mode == PlateauMode::Min ? metric : -metric;
  const bool is_relative = options_.threshold_mode == ThresholdMode::Rel && std::isfinite(best_);
  const bool is_better = value < best_ - options_.threshold * (is_relative ? std::abs(best_) : 1);
  if (is_better) best_ = value;
  bad_steps_ = is_better || cooldown_left_ > 0 ? 0 : bad_steps_ + 1;
  cooldown_left_ = std::max<int64_t>(cooldown_left_ - 1, 0);
  if (bad_steps_ <= options_.patience) return;
  for (ParamGroup& group : groups->list) {
    const double lower = std::max(group.lr * options_.factor, options_.min_lr);
    if (group.lr - lower > options_.eps) group.lr = lower;
  }
  cooldown_left_ = options_.cooldown;
  bad_steps_ = 0;
}

data::NamedTensors ReduceLROnPlateau::state_dict() const {
  return {{"best", tensor(best_, kFloat64)},
          {"num_bad_epochs", tensor(bad_steps_)},
          {"cooldown_counter", tensor(cooldown_left_)}};
}

void ReduceLROnPlateau::load_state_dict(const data::NamedTensors& saved) {
  for (const auto& [name, own] : state_dict())
    require(saved.contains(name) && saved.at(name).numel() == 1, "ReduceLROnPlateau: the state has no number \"{}\"",
            name);
  best_ = saved.at("best").item();
  bad_steps_ = saved.at("num_bad_epochs").item<int64_t>();
  cooldown_left_ = saved.at("cooldown_counter").item<int64_t>();
}

}  // namespace backtape::nn
