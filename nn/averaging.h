#pragma once

#include <backtape/autograd/ops/factories.h>
#include <backtape/nn/layer.h>

namespace backtape::nn {

/// How the weights are averaged.
struct AveragingOptions {
  std::optional<double>
      decay{};               ///< Of an exponential moving average, such as 0.999. By default all updates count alike.
  bool use_buffers = false;  ///< Average the float buffers too, which are otherwise copied.
};

/// One update of an average that has had `count` of them.
void update_average(Module& average, const Module& model, int64_t count, const AveragingOptions& options);

/// An average of a model's weights over its training, which often predicts better than the last ones. Give it a clone.
template <std::derived_from<Module> M>
class AveragedModel : public Module {
 public:
  explicit AveragedModel(M copy, AveragingOptions options = {})
      : module(add("module", std::move(copy))), options_(options) {
    module.requires_grad_(false);
  }

  /// Takes in the model's present weights. The first call copies them.
  void update_parameters(const M& model) {
    update_average(module, model, n_averaged.item<int64_t>(), options_);
    n_averaged.copy_(n_averaged.add(1));
  }
  template <class... Args>
  decltype(auto) forward(Args&&... arguments) {
    return module.forward(std::forward<Args>(arguments)...);
  }
  template <class... Args>
  decltype(auto) operator()(Args&&... arguments) {
    return forward(std::forward<Args>(arguments)...);
  }

  M& module;
  Tensor& n_averaged = add_buffer("n_averaged", tensor(0));

 private:
  AveragingOptions options_;
};

}  // namespace backtape::nn
