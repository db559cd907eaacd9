#pragma once

// Resampling along one axis, of which `interpolate` and adaptive averages are made.

#include <backtape/autograd/tensor.h>

#include <tuple>

namespace backtape::detail {

enum class Filter : std::uint8_t { Nearest, Linear, LinearFromCorners, Area };

struct Resampling {
  Filter filter;
  int64_t from;
  int64_t to;
  double factor = 0;  // of the coordinates, if it is not to / from

  auto attributes() const { return std::tie(filter, from, to, factor); }
};

Tensor resampled(const Tensor& x, int64_t axis, const Resampling& how);

}  // namespace backtape::detail
