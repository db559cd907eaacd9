#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape {

/// One number for both axes of an image, or {down, across}.
struct Size2 {
  Size2(int64_t both) : down(both), across(both) {}
  Size2(int64_t vertical, int64_t horizontal) : down(vertical), across(horizontal) {}

  int64_t down;
  int64_t across;
};

}  // namespace backtape
