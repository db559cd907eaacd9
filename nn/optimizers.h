#pragma once

// PyTorch's optimizers. Each updates a parameter in one fused pass.

#include <backtape/autograd/tensor.h>
#include <backtape/data/safetensors.h>

#include <optional>
#include <set>
#include <string_view>

namespace backtape::detail {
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
};

/// What sets a group apart. Anything left out is as the optimizer was made with.
struct GroupOptions {
  std::optional<double> lr{};
  std::optional<double> weight_decay{};
  std::optional<double> momentum{};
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

/// What all optimizers share. Any of them can be moved into one.
class Optimizer {
 public:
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

  /// A copy of the moments, step counts and settings.
  data::NamedTensors state_dict() const;
  /// Changes nothing if the state does not fit.
  void load_state_dict(const data::NamedTensors& saved);
  /// Throws as `load_state_dict` would.
  void require_fit(const data::NamedTensors& saved) const;

 protected:
  enum class Rule : std::uint8_t { Sgd, RmsProp, Adam, AdamW };
  Optimizer(Rule rule, const std::vector<Tensor>& params, ParamGroup settings);

 private:
  friend class LambdaLR;
  friend Optimizer make_optimizer(std::string_view name, const std::vector<Tensor>& params, GroupOptions options);

  struct State {
    int64_t steps = 0;
    Tensor first_moment;
    Tensor second_moment;
  };
  void add_group(const std::vector<Tensor>& params, ParamGroup settings);
  ParamGroups& groups() const;
  void require_current_parameters() const;

  Rule rule_;
  ParamGroup defaults_;
  std::shared_ptr<ParamGroups> groups_ = std::make_shared<ParamGroups>();
  std::vector<Tensor> parameters_;
  std::vector<State> states_;  // one for each parameter
  std::set<const void*> members_;
  /// Where modules keep the parameters, with each one's number.
  std::vector<std::pair<std::weak_ptr<const detail::Slot>, std::size_t>> slots_;
};

/// PyTorch's settings and defaults for SGD.
struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};
/// Gradient descent, with optional momentum.
struct SGD : Optimizer {
  explicit SGD(const std::vector<Tensor>& params, SGDOptions options = {});
};

/// PyTorch's settings and defaults for RMSprop.
struct RMSPropOptions {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
};
/// Divides each step by the root of a running mean of squared gradients.
struct RMSProp : Optimizer {
  explicit RMSProp(const std::vector<Tensor>& params, RMSPropOptions options = {});
};
using RMSprop = RMSProp;

/// PyTorch's settings and defaults for Adam and AdamW.
struct AdamOptions {
  double lr = 1e-3;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  std::optional<double> weight_decay{};  ///< By default 0 for Adam, and 0.01 for AdamW.
};
/// RMSProp with momentum and bias correction.
struct Adam : Optimizer {
  explicit Adam(const std::vector<Tensor>& params, AdamOptions options = {});
};
/// Adam whose weight decay shrinks the weights directly.
struct AdamW : Optimizer {
  explicit AdamW(const std::vector<Tensor>& params, AdamOptions options = {});
};

/// "sgd", "momentum", "nesterov" (both with momentum 0.9), "rmsprop", "adam" or "adamw", in any letter case.
Optimizer make_optimizer(std::string_view name, const std::vector<Tensor>& params, GroupOptions options = {});

/// Scales the gradients down so that their joint 2-norm is at most `max_norm`, and returns the norm
/// that they had. If that is not finite it throws, before the gradients can reach the weights.
double clip_grad_norm_(const std::vector<Tensor>& params, double max_norm);
/// Limits each element of the gradients to ±`limit`.
void clip_grad_value_(const std::vector<Tensor>& params, double limit);
/// Whether no gradient holds NaN or an infinity.
bool grads_are_finite(const std::vector<Tensor>& params);

}  // namespace backtape::nn
