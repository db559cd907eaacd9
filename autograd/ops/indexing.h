#pragma once

// What may stand between a Tensor's square brackets. Integers, slices, None and Ellipsis give a view;
// int64 tensors and bool masks give a copy.

#include <backtape/autograd/tensor.h>

#include <optional>
#include <variant>

namespace backtape {

/// A slice's missing end or, by itself, a new axis of size 1.
inline constexpr std::nullopt_t None = std::nullopt;

/// As many whole axes as the other indices leave.
inline constexpr struct EllipsisType {
} Ellipsis;

/// Python's `start:stop:step`; `Slice()` is `:`.
struct Slice {
  explicit Slice(std::optional<int64_t> first = {}, std::optional<int64_t> end = {}, int64_t stride = 1)
      : start(first.value_or(0)), stop(end.value_or(0)), step(stride) {
    // An empty optional that never held a value makes GCC warn when it is copied.
    if (!first) start.reset();
    if (!end) stop.reset();
  }
  std::optional<int64_t> start;
  std::optional<int64_t> stop;
  int64_t step;
};

/// One item between the brackets.
class Index {
 public:
  template <std::integral T>
    requires(!std::same_as<T, bool>)
  Index(T position, Location caller = Location::current()) : value(static_cast<int64_t>(position)), where(caller) {}
  Index(Slice slice, Location caller = Location::current()) : value(slice), where(caller) {}
  Index(std::nullopt_t new_axis, Location caller = Location::current()) : value(new_axis), where(caller) {}
  Index(EllipsisType rest, Location caller = Location::current()) : value(rest), where(caller) {}
  Index(const Tensor& picks, Location caller = Location::current()) : value(picks), where(caller) {}

  std::variant<int64_t, Slice, std::nullopt_t, EllipsisType, Tensor> value;
  Location where;
};

}  // namespace backtape
