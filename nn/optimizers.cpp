#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/nn/names.h>
#include <backtape/nn/optimizers.h>
#include <backtape/nn/ownership.h>

#include <cmath>
#include <set>

namespace backtape::nn {
namespace {

void check_settings(const ParamGroup& group) {
  const auto in_range = [](const char* name, double value, double end) {
    require(value >= 0 && value < end, "optimizer: {} must be at least 0 and below {}, and is {}", name, end, value);
  };
  in_range("the learning rate", group.lr, INFINITY);
  in_range("the weight decay", group.weight_decay, INFINITY);
  in_range("the momentum or first beta", group.momentum, 1);
  in_range("alpha or the second beta", group.beta2, 1);
  in_range("eps", group.eps, INFINITY);
  require(!group.nesterov || (group.momentum > 0 && group.dampening == 0),
          "optimizer: Nesterov needs momentum, and no dampening");
}

ParamGroup overridden(ParamGroup group, const GroupOptions& options) {
  group.lr = options.lr.value_or(group.lr);
  group.weight_decay = options.weight_decay.value_or(group.weight_decay);
  group.momentum = options.momentum.value_or(group.momentum);
  return group;
}

ParamGroup adam_settings(const AdamOptions& options, double default_decay) {
  return {.lr = options.lr,
          .weight_decay = options.weight_decay.value_or(default_decay),
          .momentum = options.betas.first,
          .beta2 = options.betas.second,
          .eps = options.eps};
}

constexpr double ParamGroup::* kSavedSettings[] = {&ParamGroup::lr,       &ParamGroup::weight_decay,
                                                   &ParamGroup::momentum, &ParamGroup::beta2,
                                                   &ParamGroup::eps,      &ParamGroup::dampening};

Tensor moment_in(const data::NamedTensors& saved, size_t parameter, const char* which) {
  const auto found = saved.find(fmt::format("{}.{}_moment", parameter, which));
  return found == saved.end() ? Tensor() : found->second;
}

/// Gives `values` (zeros, if undefined) the parameter's type and memory order, so that one loop walks both.
void* aligned_with(const Tensor& parameter, Tensor& values) {
  if (!values.defined()) values = zeros_like(parameter);
  if (values.dtype() != parameter.dtype()) values = values.to(parameter.dtype());
  if (values.strides() != parameter.strides()) {
    values = detail::in_order(values, detail::memory_order(parameter.shape(), parameter.strides()));
  }
  return detail::data(values);
}

}  // namespace

void ParamGroups::rescale(size_t group, double from, double to) {
  if (from == to) return;
  double& rate = list[group].lr;
  Pause& pause = pauses[group];
  if (rate != 0 || pause.schedules == 0) pause = {rate, 0};
  if (from == 0 && pause.schedules > 0) --pause.schedules;
  if (to == 0) ++pause.schedules;
  pause.rate = pause.rate / (from == 0 ? 1 : from) * (to == 0 ? 1 : to);
  rate = pause.schedules > 0 ? 0 : pause.rate;
}

Optimizer::Optimizer(Rule rule, const std::vector<Tensor>& params, ParamGroup settings)
    : rule_(rule), defaults_(std::move(settings)) {
  add_group(params, defaults_);
}

ParamGroups& Optimizer::groups() const {
  require(groups_ != nullptr, "the optimizer was moved from");
  return *groups_;
}

void Optimizer::add_param_group(const std::vector<Tensor>& params, GroupOptions options) {
  add_group(params, overridden(defaults_, options));
}

void Optimizer::add_group(const std::vector<Tensor>& params, ParamGroup settings) {
  check_settings(settings);
  require(!params.empty(), "optimizer: there are no parameters; register a model's layers with add(\"name\", layer)");
  for (const Tensor& parameter : params) {
    require(parameter.is_leaf() && parameter.impl().edge.entry && detail::is_dense(parameter),
            "optimizer: the {} tensor is no parameter; make it with clone() and requires_grad_(), as the "
            "last call",
            parameter.shape());
    require(!members_.contains(&parameter.impl()), "optimizer: the {} parameter is in two groups", parameter.shape());
  }
  ParamGroup& group = groups().list.emplace_back(std::move(settings));
  groups().pauses.emplace_back();
  for (const Tensor& parameter : params) {
    if (!members_.insert(&parameter.impl()).second) continue;
    for (const auto& slot : claim(parameter)) slots_.emplace_back(slot, parameters_.size());
    group.params.push_back(parameter);
    parameters_.push_back(parameter);
  }
  states_.resize(parameters_.size());
}

void Optimizer::require_current_parameters() const {
  for (const auto& [weak, number] : slots_) {
    const auto slot = weak.lock();
    if (!slot || slot->holds(parameters_[number]) || !slot->tensor.defined() || is_claimed(slot->tensor)) continue;
    fail(
        "a module's {} was replaced after the optimizer was made, so it would not be trained. Copy values into it "
        "with copy_ under a NoGradGuard, or make the optimizer again",
        slot->name);
  }
}

void Optimizer::zero_grad() {
  for (const Tensor& parameter : parameters_) parameter.set_grad({});
}

void Optimizer::step() {
  const OpScope scope("optimizer step", {});
  require_current_parameters();
  const bool adam = rule_ >= Rule::Adam;
  const auto rule = adam ? kernels::UpdateRule::Adam : static_cast<kernels::UpdateRule>(rule_);
  size_t grouped = 0;
  for (const ParamGroup& group : groups().list) grouped += group.params.size();
  require(grouped == states_.size(), "a group's parameters were changed; use add_param_group");

  for (auto next = states_.begin(); const ParamGroup& group : groups().list) {
    for (const Tensor& parameter : group.params) {
      State& state = *next++;
      Tensor gradient = parameter.grad();
      if (!gradient.defined()) continue;
      kernels::Update update{.weights = detail::data(parameter),
                             .gradient = aligned_with(parameter, gradient),
                             .lr = group.lr,
                             .weight_decay = group.weight_decay,
                             .beta1 = group.momentum,
                             .beta2 = group.beta2,
                             .eps = group.eps,
                             .nesterov = group.nesterov};
      if (state.first_moment.defined()) update.gradient_share = 1 - group.dampening;
      if (adam || group.momentum != 0) update.first_moment = aligned_with(parameter, state.first_moment);
      if (rule_ != Rule::Sgd) update.second_moment = aligned_with(parameter, state.second_moment);
      const auto steps = static_cast<double>(++state.steps);
      if (adam) {
        update.gradient_share = 1 - group.momentum;
        update.lr /= 1 - std::pow(group.momentum, steps);
        update.second_scale = 1 / std::sqrt(1 - std::pow(group.beta2, steps));
      }
      if (rule_ == Rule::AdamW) update.shrink = 1 - group.lr * std::exchange(update.weight_decay, 0);
      const auto kernel = kernels::of(parameter.dtype()).update[rule];
      kernels::parallel_for(parameter.numel(), parameter.numel() * (rule_ == Rule::Sgd ? 1 : 3) / 2,
                            [=](int64_t begin, int64_t end) { kernel(update, begin, end); });
      parameter.mark_changed();
    }
  }
}

data::NamedTensors Optimizer::state_dict() const {
  data::NamedTensors saved = {{"rule", tensor(static_cast<int>(rule_))}};
  std::vector<double> settings;
  std::vector<double> more;
  for (size_t i = 0; const ParamGroup& group : groups().list) {
    for (const auto setting : kSavedSettings) settings.push_back(group.*setting);
    const ParamGroups::Pause pause = group.lr == 0 ? groups().pauses[i] : ParamGroups::Pause();
    more.insert(more.end(), {group.nesterov ? 1.0 : 0.0, pause.rate, pause.schedules});
    ++i;
  }
  saved["settings"] = tensor(settings);
  saved["more_settings"] = tensor(more);
  std::vector<int64_t> steps;
  for (const State& state : states_) {
    if (state.first_moment.defined()) saved[fmt::format("{}.first_moment", steps.size())] = state.first_moment.clone();
    if (state.second_moment.defined())
      saved[fmt::format("{}.second_moment", steps.size())] = state.second_moment.clone();
    steps.push_back(state.steps);
  }
  saved["steps"] = tensor(steps);
  return saved;
}

void Optimizer::require_fit(const data::NamedTensors& saved) const {
  const auto require_list = [&](const char* name, size_t count) {
    require(saved.contains(name) && saved.at(name).numel() == static_cast<int64_t>(count),
            "the optimizer's state was saved for other parameters or groups: its \"{}\" does not have {} items", name,
            count);
  };
  require_list("rule", 1);
  require(saved.at("rule").item() == static_cast<int>(rule_),
          "the optimizer's state was saved by another kind of optimizer");
  require_list("steps", states_.size());
  require_list("settings", groups().list.size() * std::size(kSavedSettings));
  if (saved.contains("more_settings")) require_list("more_settings", groups().list.size() * 3);
  for (size_t i = 0; i < states_.size(); ++i) {
    for (const char* which : {"first", "second"}) {
      const Tensor moment = moment_in(saved, i, which);
      if (!moment.defined() || moment.shape() == parameters_[i].shape()) continue;
      fail("the optimizer's {}.{}_moment has the shape {}, not {}", i, which, moment.shape(), parameters_[i].shape());
    }
  }
}

void Optimizer::load_state_dict(const data::NamedTensors& saved) {
  require_fit(saved);
  const auto copy = [](const Tensor& moment) { return moment.defined() ? moment.clone() : moment; };
  for (size_t i = 0; const int64_t steps : saved.at("steps").to_vector<int64_t>()) {
    states_[i] = {steps, copy(moment_in(saved, i, "first")), copy(moment_in(saved, i, "second"))};
    ++i;
  }
  const std::vector<double> settings = saved.at("settings").to_vector<double>();
  const auto more =
      saved.contains("more_settings") ? saved.at("more_settings").to_vector<double>() : std::vector<double>();
  auto value = settings.begin();
  for (size_t i = 0; i < groups().list.size(); ++i) {
    ParamGroup& group = groups().list[i];
    ParamGroups::Pause& pause = groups().pauses[i];
    if (group.lr != 0) pause = {group.lr, 1};  // for a state that does not say what lies behind a rate of 0
    for (const auto setting : kSavedSettings) group.*setting = *value++;
    if (more.empty()) continue;
    group.nesterov = more[3 * i] != 0;
    pause = {more[3 * i + 1], more[3 * i + 2]};
  }
  ++groups().loads;
}

SGD::SGD(const std::vector<Tensor>& params, SGDOptions options)
    : Optimizer(Rule::Sgd, params,
                {.lr = options.lr,
                 .weight_decay = options.weight_decay,
                 .momentum = options.momentum,
                 .dampening = options.dampening,
                 .nesterov = options.nesterov}) {}

RMSProp::RMSProp(const std::vector<Tensor>& params, RMSPropOptions options)
    : Optimizer(Rule::RmsProp, params,
                {.lr = options.lr,
                 .weight_decay = options.weight_decay,
                 .momentum = options.momentum,
                 .beta2 = options.alpha,
                 .eps = options.eps}) {}

Adam::Adam(const std::vector<Tensor>& params, AdamOptions options)
    : Optimizer(Rule::Adam, params, adam_settings(options, 0)) {}

AdamW::AdamW(const std::vector<Tensor>& params, AdamOptions options)
    : Optimizer(Rule::AdamW, params, adam_settings(options, 0.01)) {}

Optimizer make_optimizer(std::string_view name, const std::vector<Tensor>& params, GroupOptions options) {
  using Params = const std::vector<Tensor>&;
  static constexpr struct {
    const char* name;
    Optimizer (*make)(Params);
  } kKinds[] = {{"sgd", [](Params all) -> Optimizer { return SGD(all); }},
                {"momentum", [](Params all) -> Optimizer { return SGD(all, {.momentum = 0.9}); }},
                {"nesterov", [](Params all) -> Optimizer { return SGD(all, {.momentum = 0.9, .nesterov = true}); }},
                {"rmsprop", [](Params all) -> Optimizer { return RMSProp(all); }},
                {"adam", [](Params all) -> Optimizer { return Adam(all); }},
                {"adamw", [](Params all) -> Optimizer { return AdamW(all); }}};
  Optimizer optimizer = find_by_name(kKinds, name, "optimizer").make(params);
  optimizer.defaults_ = overridden(optimizer.defaults_, options);
  optimizer.param_groups()[0] = overridden(optimizer.param_groups()[0], options);
  check_settings(optimizer.defaults_);
  return optimizer;
}

}  // namespace backtape::nn
