#include <backtape/autograd/ops.h>
#include <backtape/nn/names.h>
#include <backtape/nn/optim/optimizers.h>

#include <cmath>

namespace backtape::nn {
namespace {

/// With momentum, the first step's gradient is not dampened.
void update_with_momentum(const Tensor& weights, const Tensor& grad, ParamState& state, const ParamGroup& group,
                          const Tensor& second_moment) {
  const Tensor none;
  const double share = group.dampening != 0 && state.contains("first_moment") ? 1 - group.dampening : 1;
  fused_update_(weights, grad, group.momentum != 0 ? state["first_moment"] : none, second_moment,
                {.lr = group.lr,
                 .weight_decay = group.weight_decay,
                 .beta1 = group.momentum,
                 .beta2 = group.beta2,
                 .eps = group.eps,
                 .gradient_share = share,
                 .nesterov = group.nesterov,
                 .divides_first = true,
                 .may_wait = true});
}

void update_sgd(Tensor& weights, const Tensor& grad, ParamState& state, const ParamGroup& group) {
  update_with_momentum(weights, grad, state, group, {});
}

void update_rmsprop(Tensor& weights, const Tensor& grad, ParamState& state, const ParamGroup& group) {
  update_with_momentum(weights, grad, state, group, state["second_moment"]);
}

template <bool kDecouplesDecay>
void update_adam(Tensor& weights, const Tensor& grad, ParamState& state, const ParamGroup& group) {
  const auto steps = static_cast<double>(state.steps);
  fused_update_(weights, grad, state["first_moment"], state["second_moment"],
                {.lr = group.lr / (1 - std::pow(group.momentum, steps)),
                 .weight_decay = kDecouplesDecay ? 0 : group.weight_decay,
                 .shrink = kDecouplesDecay ? 1 - group.lr * group.weight_decay : 1,
                 .beta1 = group.momentum,
                 .beta2 = group.beta2,
                 .eps = group.eps,
                 .gradient_share = 1 - group.momentum,
                 .second_scale = 1 / std::sqrt(1 - std::pow(group.beta2, steps)),
                 .nesterov = group.nesterov,
                 .may_wait = true});
}

void update_adagrad(Tensor& weights, const Tensor& grad, ParamState& state, const ParamGroup& group) {
  const Tensor slope = group.weight_decay != 0 ? grad + group.weight_decay * weights : grad;
  Tensor& squares = state["sum"];
  if (state.steps == 1) squares.fill_(group.extra.at("initial_accumulator_value"));
  squares += square(slope);
  weights -= slope / (sqrt(squares) + group.eps) *
             (group.lr / (1 + static_cast<double>(state.steps - 1) * group.extra.at("lr_decay")));
}

ParamGroup settings_of(const AdagradOptions& options) {
  require(options.lr_decay >= 0 && options.initial_accumulator_value >= 0,
          "Adagrad: the decay and the initial sum must not be negative");
  return {.lr = options.lr,
          .weight_decay = options.weight_decay,
          .eps = options.eps,
          .extra = {{"lr_decay", options.lr_decay}, {"initial_accumulator_value", options.initial_accumulator_value}}};
}

ParamGroup settings_of(const SGDOptions& options) {
  return {.lr = options.lr,
          .weight_decay = options.weight_decay,
          .momentum = options.momentum,
          .dampening = options.dampening,
          .nesterov = options.nesterov};
}

ParamGroup settings_of(const RMSPropOptions& options) {
  return {.lr = options.lr,
          .weight_decay = options.weight_decay,
          .momentum = options.momentum,
          .beta2 = options.alpha,
          .eps = options.eps};
}

ParamGroup settings_of(const AdamOptions& options, double default_decay) {
  return {.lr = options.lr,
          .weight_decay = options.weight_decay.value_or(default_decay),
          .momentum = options.betas.first,
          .beta2 = options.betas.second,
          .eps = options.eps};
}

}  // namespace

SGD::SGD(const Tensors& params, SGDOptions options) : Optimizer("sgd", params, settings_of(options), update_sgd) {}

RMSProp::RMSProp(const Tensors& params, RMSPropOptions options)
    : Optimizer("rmsprop", params, settings_of(options), update_rmsprop) {}

Adam::Adam(const Tensors& params, AdamOptions options)
    : Optimizer("adam", params, settings_of(options, 0), update_adam<false>) {}

AdamW::AdamW(const Tensors& params, AdamOptions options)
    : Optimizer("adamw", params, settings_of(options, 0.01), update_adam<true>) {}

Adagrad::Adagrad(const Tensors& params, AdagradOptions options)
    : Optimizer("adagrad", params, settings_of(options), update_adagrad) {}

Optimizer make_optimizer(std::string_view name, const Tensors& params, GroupOptions options) {
  const struct {
    const char* name;
    const char* kind;
    ParamGroup settings;
    Optimizer::Update update;
  } choices[] = {{"sgd", "sgd", settings_of(SGDOptions()), update_sgd},
                 {"momentum", "sgd", settings_of(SGDOptions{.momentum = 0.9}), update_sgd},
                 {"nesterov", "sgd", settings_of(SGDOptions{.momentum = 0.9, .nesterov = true}), update_sgd},
                 {"rmsprop", "rmsprop", settings_of(RMSPropOptions()), update_rmsprop},
                 {"adam", "adam", settings_of({}, 0), update_adam<false>},
                 {"adamw", "adamw", settings_of({}, 0.01), update_adam<true>},
                 {"adagrad", "adagrad", settings_of(AdagradOptions()), update_adagrad}};
  const auto& choice = find_by_name(choices, name, "optimizer");
  return {choice.kind, params, options.applied_to(choice.settings), choice.update};
}

}  // namespace backtape::nn
