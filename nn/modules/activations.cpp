// Inline, these would be compiled in every user's program.

#include <backtape/nn/modules/activations.h>

namespace backtape::nn {

LeakyReLU::LeakyReLU(double slope) : TunedActivation(slope) {}
ELU::ELU(double alpha) : TunedActivation(alpha) {}
GLU::GLU(Axis axis) : TunedActivation(axis) {}
Softmax::Softmax(Axis axis) : TunedActivation(axis) {}
LogSoftmax::LogSoftmax(Axis axis) : TunedActivation(axis) {}

PReLU::PReLU(int64_t slopes, double initial)
    : Layer(slopes, initial), weight(add_parameter("weight", full({slopes}, initial))) {}

}  // namespace backtape::nn
