#pragma once

#include <backtape/autograd/tensor.h>
#include <backtape/data/safetensors.h>

#include <optional>
#include <set>
#include <string_view>

namespace backtape::nn::internal {
struct Slot;
}

namespace backtape::nn {

/// Parameters with the settings that they share, which may be changed between steps.
struct ParamGroup {
  std::vector<Tensor> params{};
  double lr = 0;
  double weight_decay = 0;
  double momentum = 0;  ///< Adam's first beta too.
  double beta2 = 0;     ///< RMSProp's alpha too.
  double eps = 0;
  double dampening = 0;
  bool nesterov = false;
  std::map<std::string, double> extra{};  ///< Further settings, for an optimizer of your own.
};

/// What sets a group apart. Anything left out is as the optimizer was made with.
struct GroupOptions {
  std::optional<double> lr{};
  std::optional<double> weight_decay{};
  std::optional<double> momentum{};

  ParamGroup applied_to(ParamGroup group) const;
};

/// An optimizer's groups. They stay where they are when it moves, so its schedules can follow them.
struct ParamGroups {
  /// What a rate would be without the schedules that hold it at 0.
  struct Pause {
    double rate = 0;
    double schedules = 0;
  };
  /// Takes a schedule's old factor out of a group's rate, and puts its new one in.
  void rescale(std::size_t group, double from, double to);

  std::vector<ParamGroup> list;
  std::vector<Pause> pauses;
  int64_t loads = 0;  ///< How often a state was loaded.
};

/// What an optimizer keeps for one parameter. All of it goes into checkpoints.
class ParamState {
 public:
  explicit ParamState(Tensor parameter) : parameter_(std::move(parameter)) {}
  ParamState(ParamState&&) = default;

  /// A tensor that starts as zeros like the parameter. Keep it as a `Tensor&`, and change it or assign to it.
  Registered& operator[](std::string_view name);
  bool contains(std::string_view name) const { return tensors_.contains(name); }

  int64_t steps = 0;  ///< The parameter's updates, with the current one.

 private:
  friend class Optimizer;

  Tensor parameter_;
  std::map<std::string, Registered, std::less<>> tensors_;
};

/// Groups of parameters, their state, and a function that updates one of them. That is all there is to any
/// optimizer, so each can be moved into this type without loss.
class Optimizer {
 public:
  /// Changes a parameter, or assigns to it. Nothing is recorded meanwhile.
  using Update = void (*)(Tensor& parameter, const Tensor& grad, ParamState& state, const ParamGroup& group);

  /// A saved state loads only into an optimizer of the same name.
  Optimizer(std::string name, const std::vector<Tensor>& params, ParamGroup settings, Update update);
  Optimizer(const Optimizer&) = delete;
  Optimizer(Optimizer&&) = default;
  Optimizer& operator=(Optimizer&&) = default;
  ~Optimizer() = default;

  /// Updates each parameter that has a gradient.
  void step();
  /// Clears the gradients.
  void zero_grad();

  /// Adds parameters with settings of their own.
  void add_param_group(const std::vector<Tensor>& params, GroupOptions options = {});
  std::span<ParamGroup> param_groups() { return groups().list; }
  /// The parameters of all groups.
  const std::vector<Tensor>& parameters() const { return parameters_; }

  /// A copy of the state and the settings.
  data::NamedTensors state_dict() const;
  /// Changes nothing if the state does not fit.
  void load_state_dict(const data::NamedTensors& saved);
  /// Throws as `load_state_dict` would.
  void require_fit(const data::NamedTensors& saved) const;

 private:
  friend class LambdaLR;
  friend class ReduceLROnPlateau;

  void add_group(const std::vector<Tensor>& params, ParamGroup settings);
  ParamGroups& groups() const;
  void require_current_parameters() const;

  std::string name_;
  Update update_;
  ParamGroup defaults_;
  std::shared_ptr<ParamGroups> groups_ = std::make_shared<ParamGroups>();
  std::vector<Tensor> parameters_;
  std::vector<ParamState> states_;  // one for each parameter
  std::set<const void*> members_;
  /// Where modules keep the parameters, with each one's number.
  std::vector<std::pair<std::weak_ptr<const internal::Slot>, std::size_t>> slots_;
};

}  // namespace backtape::nn
