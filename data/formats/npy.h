#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape::data {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// What precedes a row-major tensor's bytes in an NPY file.
std::string npy_header(const Tensor& array);

}  // namespace backtape::data
