#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/nn/family.h>
#include <backtape/nn/names.h>
#include <backtape/nn/optimizers.h>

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

Optimizer::Optimizer(Rule rule, const std::vector<Tensor>& params, ParamGroup settings) : rule_(rule) {
  add_group(params, std::move(settings));
}

void Optimizer::add_param_group(const std::vector<Tensor>& params, GroupOptions options) {
  add_group(params, overridden(groups_[0], options));
}

void Optimizer::add_group(const std::vector<Tensor>& params, ParamGroup settings) {
  check_settings(settings);
  require(!params.empty(), "optimizer: there are no parameters; register a model's layers with add(\"name\", layer)");
  std::set<const void*> earlier;
  std::set<const void*> met;
  for (const Tensor& parameter : parameters_) earlier.insert(&parameter.impl());
  settings.params.clear();
  for (const Tensor& parameter : params) {
    require(parameter.is_leaf() && parameter.impl().edge.entry && detail::is_dense(parameter),
            "optimizer: the {} tensor is no parameter; make it with clone() and requires_grad_(), as the "
            "last call",
            parameter.shape());
    require(!earlier.contains(&parameter.impl()), "optimizer: the {} parameter is in two groups", parameter.shape());
    if (met.insert(&parameter.impl()).second) settings.params.push_back(parameter);
    mark_listed(parameter);
  }
  parameters_.insert(parameters_.end(), settings.params.begin(), settings.params.end());
  states_.resize(parameters_.size());
  groups_.push_back(std::move(settings));
}

void Optimizer::zero_grad() {
  for (const Tensor& parameter : parameters_) parameter.set_grad({});
}

void Optimizer::step() {
  const OpScope scope("optimizer step", {});
  require_no_stray_parameter();
  const bool adam = rule_ >= Rule::Adam;
  const auto rule = adam ? kernels::UpdateRule::Adam : static_cast<kernels::UpdateRule>(rule_);
  size_t grouped = 0;
  for (const ParamGroup& group : groups_) grouped += group.params.size();
  require(grouped == states_.size(), "a group's parameters were changed; use add_param_group");

  for (auto next = states_.begin(); const ParamGroup& group : groups_) {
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
  for (const ParamGroup& group : groups_) {
    for (const auto setting : kSavedSettings) settings.push_back(group.*setting);
  }
  saved["settings"] = tensor(settings);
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

void Optimizer::load_state_dict(const data::NamedTensors& saved) {
  const auto list = [&](const char* name, size_t count) {
    require(saved.contains(name) && saved.at(name).numel() == static_cast<int64_t>(count),
            "the optimizer's state was saved for other parameters or groups: its \"{}\" does not have {} items", name,
            count);
    return saved.at(name).to_vector<double>();
  };
  require(list("rule", 1)[0] == static_cast<int>(rule_),
          "the optimizer's state was saved by another kind of optimizer");
  const std::vector<double> steps = list("steps", states_.size());
  const std::vector<double> settings = list("settings", groups_.size() * std::size(kSavedSettings));
  std::vector<State> states;
  for (size_t i = 0; i < states_.size(); ++i) {
    const auto moment = [&](const char* which) {
      const auto found = saved.find(fmt::format("{}.{}_moment", i, which));
      if (found == saved.end()) return Tensor();
      require(found->second.shape() == parameters_[i].shape(), "the optimizer's {} has the shape {}, not {}",
              found->first, found->second.shape(), parameters_[i].shape());
      return found->second.clone();
    };
    states.push_back({static_cast<int64_t>(steps[i]), moment("first"), moment("second")});
  }
  states_ = std::move(states);
  for (auto value = settings.begin(); ParamGroup & group : groups_) {
    for (const auto setting : kSavedSettings) group.*setting = *value++;
  }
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
  ParamGroup& group = optimizer.param_groups()[0];
  group = overridden(group, options);
  check_settings(group);
  return optimizer;
}

}  // namespace backtape::nn
