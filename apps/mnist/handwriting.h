#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape::mnist {

/// Turns a photo or drawing of one character, as `read_picture` gives it, into what MNIST holds: uint8
/// [side, side], light on black, fitted to `box` pixels and centred by mass. Undefined if it is blank.
Tensor prepare_digit(const Tensor& picture, int64_t side = 28, int64_t box = 20);

}  // namespace backtape::mnist
