#pragma once

// The element-wise ops and softmax, as layers for a Sequential.

#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/softmax.h>
#include <backtape/autograd/ops/unary.h>
#include <backtape/nn/layer.h>

namespace backtape::nn {

/// A layer that calls an op.
template <class Self, Tensor (*kFunction)(const DonatableInput&)>
struct Activation : BuiltInLayer<Self> {
  BACKTAPE_OUT_OF_LINE Activation() = default;
  BACKTAPE_LAYER_BASE(Activation)
  Tensor forward(const Tensor& x) const { return kFunction(x); }

 private:
  Module::ElementwiseOp elementwise_op() const override { return typeid(*this) == typeid(Self) ? kFunction : nullptr; }
};

/// An activation with one setting.
template <class Self, class Setting, auto kFunction>
class TunedActivation : public BuiltInLayer<Self> {
 public:
  BACKTAPE_OUT_OF_LINE explicit TunedActivation(Setting setting) : BuiltInLayer<Self>(setting), setting_(setting) {}
  BACKTAPE_LAYER_BASE(TunedActivation)
  Tensor forward(const Tensor& x) const { return kFunction(x, setting_); }

 private:
  std::string settings() const override { return fmt::format("{}", setting_); }
  Setting setting_;
};

/// Each applies the op of its name.
struct ReLU : Activation<ReLU, relu> {};
struct Sigmoid : Activation<Sigmoid, sigmoid> {};
struct Tanh : Activation<Tanh, tanh> {};
struct Softplus : Activation<Softplus, softplus> {};
struct SiLU : Activation<SiLU, silu> {};
struct GELU : Activation<GELU, gelu> {};
struct ReLU6 : Activation<ReLU6, relu6> {};
struct Mish : Activation<Mish, mish> {};
struct Hardswish : Activation<Hardswish, hardswish> {};
struct LogSigmoid : Activation<LogSigmoid, logsigmoid> {};
/// PyTorch's GELU("tanh").
struct GELUTanh : Activation<GELUTanh, gelu_tanh> {};

/// These take the op's second argument.
struct LeakyReLU : TunedActivation<LeakyReLU, double, leaky_relu> {
  explicit LeakyReLU(double slope = 0.01);
};
struct ELU : TunedActivation<ELU, double, elu> {
  explicit ELU(double alpha = 1);
};
struct GLU : TunedActivation<GLU, Axis, glu> {
  explicit GLU(Axis axis = -1);
};
struct Softmax : TunedActivation<Softmax, Axis, softmax> {
  explicit Softmax(Axis axis);
};
struct LogSoftmax : TunedActivation<LogSoftmax, Axis, log_softmax> {
  explicit LogSoftmax(Axis axis);
};

/// A leaky ReLU that learns its slope: one, or one for each channel.
struct PReLU : BuiltInLayer<PReLU> {
  explicit PReLU(int64_t slopes = 1, double initial = 0.25);
  Tensor forward(const Tensor& x) const { return prelu(x, weight); }

  Tensor& weight;
};

/// Passes its input on.
struct Identity : BuiltInLayer<Identity> {
  static Tensor forward(const Tensor& x) { return x; }
};

}  // namespace backtape::nn
