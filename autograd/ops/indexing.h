#pragma once

// What may stand between a Tensor's square brackets. Integers, slices, None and Ellipsis give a view;
// int64 tensors and bool masks give a copy, which can be assigned to while it has no name.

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

/// An item that is no tensor.
class ViewIndex : public Index {
 public:
  template <class T>
    requires(!std::derived_from<T, Tensor> && !std::derived_from<T, Index> && std::convertible_to<T, Index>)
  ViewIndex(T item, Location caller = Location::current()) : Index(item, caller) {}
};

/// The copy that indexing by tensors gives. As in `x[rows] = 0`, assigning to it before it has a name changes x.
class Indexed : public Tensor {
 public:
  Indexed() = default;
  Indexed(const Tensor& x, std::span<const Index> indices);
  Indexed(const Indexed&) = default;
  Indexed(Indexed&&) = default;
  ~Indexed() = default;

  void operator=(const Operand& values) &&;  // NOLINT(misc-unconventional-assign-operator)
  /// Assigning to a variable rebinds the handle.
  Indexed& operator=(const Tensor& other) & {
    Tensor::operator=(other);
    target_ = Tensor();
    return *this;
  }
  Indexed& operator=(const Indexed& other) & {
    return *this = static_cast<const Tensor&>(other);
  }  // NOLINT(bugprone-unhandled-self-assignment)

 private:
  Tensor target_;  // with the axes that tensors pick side by side
  int64_t first_axis_ = 0;
  int64_t axes_ = 0;
  Tensor places_;  // in those axes, merged
};

/// `x[rows] += 1` reads, adds and writes back, so a row that is named twice gains 1.
void operator+=(Indexed&& part, const Operand& value);
void operator-=(Indexed&& part, const Operand& value);
void operator*=(Indexed&& part, const Operand& value);
void operator/=(Indexed&& part, const Operand& value);

template <class>
Indexed Tensor::operator[](std::initializer_list<Index> indices) const& {
  return {*this, indices};
}
template <class>
Indexed Tensor::operator[](const Index& index) const& {
  return {*this, {&index, 1}};
}
template <class>
Indexed Tensor::operator[](std::initializer_list<Index> indices) && {
  return {Tensor(std::move(*this)), indices};
}
template <class>
Indexed Tensor::operator[](const Index& index) && {
  return {Tensor(std::move(*this)), {&index, 1}};
}

}  // namespace backtape
