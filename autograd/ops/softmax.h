#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape {

Tensor softmax(const Input& x, int64_t axis);
/// log(softmax(x)), exact also where the probabilities underflow.
Tensor log_softmax(const Input& x, int64_t axis);

}  // namespace backtape
