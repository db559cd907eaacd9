#include <backtape/autograd/ops.h>
#include <backtape/nn/optim/optimizer.h>
#include <backtape/nn/ownership.h>

#include <algorithm>
#include <cmath>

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

bool is_gapless(const Tensor& x) {
  int64_t last = 0;
  for (int64_t axis = 0; axis < x.dim(); ++axis) last += (x.size(axis) - 1) * x.strides()[axis];
  return x.is_contiguous() || last + 1 == x.numel();
}

constexpr double ParamGroup::* kSavedSettings[] = {&ParamGroup::lr,       &ParamGroup::weight_decay,
                                                   &ParamGroup::momentum, &ParamGroup::beta2,
                                                   &ParamGroup::eps,      &ParamGroup::dampening};

/// How a state names its optimizer: the built-in ones by number, and others by their letters.
Tensor saved_name(const std::string& name) {
  constexpr std::string_view kNumbered[] = {"sgd", "rmsprop", "adam", "adamw"};
  const auto* const found = std::ranges::find(kNumbered, name);
  return found != std::end(kNumbered) ? tensor(found - kNumbered)
                                      : tensor(std::vector<std::uint8_t>(name.begin(), name.end()));
}

/// Each parameter's rank and sizes.
Tensor saved_shapes(const Tensors& parameters) {
  std::vector<int64_t> numbers;
  for (const Tensor& parameter : parameters) {
    numbers.push_back(parameter.dim());
    numbers.insert(numbers.end(), parameter.shape().begin(), parameter.shape().end());
  }
  return tensor(numbers);
}

/// Calls `visit(name, tensor)` on what was saved for one parameter.
void for_each_saved(const data::NamedTensors& saved, size_t parameter, const auto& visit) {
  const std::string prefix = fmt::format("{}.", parameter);
  for (auto at = saved.lower_bound(prefix); at != saved.end() && at->first.starts_with(prefix); ++at) {
    visit(at->first.substr(prefix.size()), at->second);
  }
}

}  // namespace

ParamGroup GroupOptions::applied_to(ParamGroup group) const {
  group.lr = lr.value_or(group.lr);
  group.weight_decay = weight_decay.value_or(group.weight_decay);
  group.momentum = momentum.value_or(group.momentum);
  return group;
}

Registered& ParamState::operator[](std::string_view name) {
  const auto found = tensors_.find(name);
  Registered& kept = found != tensors_.end() ? found->second : tensors_[std::string(name)];
  if (!kept.defined()) {
    kept = zeros_like(parameter_);
  } else if (kept.dtype() != parameter_.dtype() || kept.strides() != parameter_.strides()) {
    // It was loaded, or the model was converted. In the parameter's layout, one loop can walk both.
    if (is_floating(kept.dtype()) && kept.shape() == parameter_.shape()) kept = zeros_like(parameter_).copy_(kept);
  }
  return kept;
}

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

Optimizer::Optimizer(std::string name, const std::vector<Tensor>& params, ParamGroup settings, Update update)
    : name_(std::move(name)), update_(update), defaults_(std::move(settings)) {
  require(update != nullptr && defaults_.params.empty(),
          "optimizer: it needs an update function, and no params among its settings");
  add_group(params, defaults_);
}

ParamGroups& Optimizer::groups() const {
  require(groups_ != nullptr, "the optimizer was moved from");
  return *groups_;
}

void Optimizer::add_param_group(const std::vector<Tensor>& params, GroupOptions options) {
  add_group(params, options.applied_to(defaults_));
}

void Optimizer::add_group(const std::vector<Tensor>& params, ParamGroup settings) {
  check_settings(settings);
  require(!params.empty(), "optimizer: there are no parameters; register a model's layers with add(\"name\", layer)");
  for (const Tensor& parameter : params) {
    require(is_parameter(parameter) && is_gapless(parameter),
            "optimizer: the {} tensor is no parameter; make it with clone() and requires_grad_(), as the "
            "last call",
            parameter.shape());
    require(!members_.contains(parameter.id()), "optimizer: the {} parameter is in two groups", parameter.shape());
  }
  ParamGroup& group = groups().list.emplace_back(std::move(settings));
  groups().pauses.emplace_back();
  for (const Tensor& parameter : params) {
    if (!members_.insert(parameter.id()).second) continue;
    for (const auto& slot : claim(parameter)) slots_.emplace_back(slot, parameters_.size());
    group.params.push_back(parameter);
    parameters_.push_back(parameter);
    states_.emplace_back(parameter);
  }
}

void Optimizer::require_current_parameters() const {
  for (const auto& [weak, number] : slots_) {
    const auto slot = weak.lock();
    if (!slot || slot->holds(parameters_[number])) continue;
    const Tensor& current = slot->tensor.defined() ? slot->tensor : slot->successor;
    if (!current.defined() || is_claimed(current)) continue;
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
  const NoGradGuard no_grad;
  size_t grouped = 0;
  for (const ParamGroup& group : groups().list) grouped += group.params.size();
  require(grouped == states_.size(), "a group's parameters were changed; use add_param_group");

  const auto update_all = [&] {
    for (auto next = states_.begin(); const ParamGroup& group : groups().list) {
      for (const Tensor& parameter : group.params) {
        ParamState& state = *next++;
        const Tensor gradient = parameter.grad();
        if (!gradient.defined()) continue;
        ++state.steps;
        Tensor updated = parameter;
        update_(updated, gradient, state, group);
        if (updated.id() != parameter.id()) parameter.copy_(updated);
      }
    }
  };
  in_one_pass(std::cref(update_all));
}

data::NamedTensors Optimizer::state_dict() const {
  std::vector<double> settings;
  std::vector<double> more;
  std::vector<double> extra;
  for (size_t i = 0; const ParamGroup& group : groups().list) {
    for (const auto setting : kSavedSettings) settings.push_back(group.*setting);
    const ParamGroups::Pause pause = group.lr == 0 ? groups().pauses[i] : ParamGroups::Pause();
    more.insert(more.end(), {group.nesterov ? 1.0 : 0.0, pause.rate, pause.schedules});
    for (const auto& [name, value] : group.extra) extra.push_back(value);
    ++i;
  }
  data::NamedTensors saved = {{"rule", saved_name(name_)},
                              {"shapes", saved_shapes(parameters_)},
                              {"settings", tensor(settings)},
                              {"more_settings", tensor(more)}};
  if (!extra.empty()) saved["extra_settings"] = tensor(extra);
  std::vector<int64_t> steps;
  for (const ParamState& state : states_) {
    for (const auto& [name, kept] : state.tensors_) {
      if (kept.defined()) saved[fmt::format("{}.{}", steps.size(), name)] = kept.clone();
    }
    steps.push_back(state.steps);
  }
  saved["steps"] = tensor(steps);
  return saved;
}

void Optimizer::require_fit(const data::NamedTensors& saved) const {
  const auto require_list = [&](const char* name, size_t count) {
    require((saved.contains(name) ? saved.at(name).numel() : 0) == static_cast<int64_t>(count),
            "the optimizer's state was saved for other parameters or groups: its \"{}\" does not have {} items", name,
            count);
  };
  require(saved.contains("rule") && equal(saved.at("rule"), saved_name(name_)),
          "the optimizer's state was saved by another kind of optimizer");
  require_list("steps", states_.size());
  require_list("settings", groups().list.size() * std::size(kSavedSettings));
  if (saved.contains("more_settings")) require_list("more_settings", groups().list.size() * 3);
  size_t extra = 0;
  for (const ParamGroup& group : groups().list) extra += group.extra.size();
  require_list("extra_settings", extra);
  for (size_t i = 0; i < states_.size(); ++i) {
    for_each_saved(saved, i, [&, &shape = parameters_[i].shape()](const std::string& name, const Tensor& kept) {
      require((name != "first_moment" && name != "second_moment") || kept.shape() == shape,
              "the optimizer's {}.{} has the shape {}, not {}", i, name, kept.shape(), shape);
    });
  }
  require(!saved.contains("shapes") || equal(saved.at("shapes"), saved_shapes(parameters_)),
          "the optimizer's state was saved for parameters of other shapes");
}

void Optimizer::load_state_dict(const data::NamedTensors& saved) {
  require_fit(saved);
  for (size_t i = 0; const int64_t steps : saved.at("steps").to_vector<int64_t>()) {
    ParamState& state = states_[i];
    state.steps = steps;
    state.tensors_.clear();
    for_each_saved(saved, i++,
                   [&](const std::string& name, const Tensor& kept) { state.tensors_[name] = kept.clone(); });
  }
  const auto list = [&](const char* name) {
    return saved.contains(name) ? saved.at(name).to_vector<double>() : std::vector<double>();
  };
  const std::vector<double> settings = list("settings");
  const std::vector<double> more = list("more_settings");
  const std::vector<double> extra = list("extra_settings");
  auto value = settings.begin();
  auto extra_value = extra.begin();
  for (size_t i = 0; i < groups().list.size(); ++i) {
    ParamGroup& group = groups().list[i];
    ParamGroups::Pause& pause = groups().pauses[i];
    if (group.lr != 0) pause = {group.lr, 1};  // for a state that does not say what lies behind a rate of 0
    for (const auto setting : kSavedSettings) group.*setting = *value++;
    for (auto& [name, setting] : group.extra) setting = *extra_value++;
    if (more.empty()) continue;
    group.nesterov = more[3 * i] != 0;
    pause = {more[3 * i + 1], more[3 * i + 2]};
  }
  ++groups().loads;
}

}  // namespace backtape::nn
