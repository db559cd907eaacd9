#pragma once

// A dense network in a few lines: add layers, finish with a cost, fit, predict.

#include <backtape/nn/modules/containers.h>
#include <backtape/nn/train.h>

namespace backtape::nn {

/// How `Network::fit` trains.
struct FitOptions {
  double lr = 1e-3;
  std::string optimizer = "adam";  ///< As for `make_optimizer`.
  int64_t epochs = 10;
  int64_t batch = 0;            ///< 0 for all the examples at once; smaller batches are shuffled.
  double validation_split = 0;  ///< The share of the examples to hold out.
  int64_t patience = 0;         ///< As in TrainOptions, like the callbacks.
  std::function<bool(const Progress&)> on_step{};
  std::function<bool(const History&)> on_epoch{};
};

/// How a Network's weights start.
struct NetworkOptions {
  /// "default" (PyTorch's), or with zero biases "normal" (N(0, 1)), "xavier" or "kaiming".
  std::string initializer = "default";
};

/// A stack of dense layers with its cost.
class Network : public Module {
 public:
  /// Without a number of inputs, the first `fit` or load takes it from its data.
  explicit Network(int64_t inputs = 0, NetworkOptions options = {});

  /// A layer with "identity", "relu", "sigmoid", "tanh", "elu" or "softplus". Names take any letter case.
  Network& add(int64_t width, std::string_view activation = "identity");
  /// "softmax_cross_entropy" (or "cross_entropy"), "sigmoid_cross_entropy", "mse" or "hinge".
  /// The first two apply their softmax or sigmoid themselves.
  Network& finish(std::string_view cost);

  /// x is [examples, inputs]. y holds class indices, or a row of one-hot or real targets for each example.
  /// A second call goes on from the first one's weights.
  History fit(const Tensor& x, const Tensor& y, const FitOptions& options = {});
  /// The mean cost, and the accuracy if the targets are classes.
  Metrics evaluate(const Tensor& x, const Tensor& y);

  /// For a batch or one sample: the class of each, which for a single output is 0 or 1. It throws if the targets
  /// were not classes, and for "mse" until `fit` or `evaluate` has shown that they are.
  Tensor predict(const Tensor& x);
  /// The last layer's outputs.
  Tensor predict_raw(const Tensor& x);
  /// The same, recorded, for a loop of your own.
  Tensor forward(const Tensor& x);

  /// As for any module, also before the layers are built.
  void to(DType type);
  /// A deep copy.
  Network clone() const;

  struct Cost;

 private:
  struct Planned {
    int64_t width;
    std::string activation;
  };
  void build();
  void prepare_for(const StateDict& state, const std::string& prefix) override;
  Tensor as_input(const Tensor& x) const;
  data::Dataset dataset(const Tensor& x, const Tensor& y);
  bool are_classes(const Tensor& y) const;
  StepFunction step_function(bool has_classes);

  int64_t inputs_;
  NetworkOptions options_;
  std::vector<Planned> plan_;
  const Cost* cost_ = nullptr;
  std::optional<bool> has_classes_;
  DType type_ = kFloat32;
  Sequential& layers_ = Module::add("layers", Sequential());
};

}  // namespace backtape::nn
