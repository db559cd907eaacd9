// Each layer alone, forward and backward, at a usual size.

#include "benchmarks/workloads/training.h"

namespace workloads {
namespace {

template <class Layer, class... Args>
bool add_layer(const std::string& name, const bt::Shape& input, Args... arguments) {
  return add("layer/" + name, [=](benchmark::State& state) {
    Layer layer(arguments...);
    const bt::Tensor x =
        std::same_as<Layer, bt::nn::Embedding> ? bt::randint(0, 1000, input) : bt::randn(input).requires_grad_();
    const auto forward = [&] {
      if constexpr (requires { layer(x).output; }) {
        return layer(x).output;
      } else {
        return layer(x);
      }
    };
    const bt::Tensor upstream = bt::rand_like(forward());
    for ([[maybe_unused]] auto iteration : state) {
      forward().backward(upstream);
      layer.zero_grad();
      x.set_grad({});
    }
  });
}

const bool layers_registered = [] {
  using namespace bt::nn;
  const bt::Shape rows = {128, 256};
  const bt::Shape signals = {32, 16, 256};
  const bt::Shape images = {32, 16, 28, 28};
  const bt::Shape steps = {64, 16, 64};
  return add_layer<Linear>("Linear", rows, 256, 256) && add_layer<Embedding>("Embedding", {16, 64}, 1000, 64) &&
         add_layer<Flatten>("Flatten", images) && add_layer<Dropout>("Dropout", rows) &&
         add_layer<Conv1d>("Conv1d", signals, 16, 32, 5) && add_layer<Conv2d>("Conv2d", images, 16, 32, 3) &&
         add_layer<MaxPool1d>("MaxPool1d", signals, 2) && add_layer<MaxPool2d>("MaxPool2d", images, 2) &&
         add_layer<AvgPool1d>("AvgPool1d", signals, 2) && add_layer<AvgPool2d>("AvgPool2d", images, 2) &&
         add_layer<BatchNorm>("BatchNorm", images, 16) && add_layer<LayerNorm>("LayerNorm", rows, 256) &&
         add_layer<MultiheadAttention>("MultiheadAttention", steps, 64, 4) && add_layer<GRU>("GRU", steps, 64, 64) &&
         add_layer<LSTM>("LSTM", steps, 64, 64) && add_layer<ReLU>("ReLU", rows) &&
         add_layer<LeakyReLU>("LeakyReLU", rows) && add_layer<ELU>("ELU", rows) &&
         add_layer<Sigmoid>("Sigmoid", rows) && add_layer<Tanh>("Tanh", rows) &&
         add_layer<Softplus>("Softplus", rows) && add_layer<SiLU>("SiLU", rows) && add_layer<GELU>("GELU", rows) &&
         add_layer<GELUTanh>("GELUTanh", rows) && add_layer<Softmax>("Softmax", rows, 1) &&
         add_layer<LogSoftmax>("LogSoftmax", rows, 1);
}();

}  // namespace
}  // namespace workloads
