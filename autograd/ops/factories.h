#pragma once

#include <backtape/autograd/tensor.h>

#include <optional>

namespace backtape {

/// A number, or nested braces of numbers.
class Literal {
 public:
  template <Number T>
  Literal(T value) : values(1, value) {}
  Literal(std::initializer_list<Literal> items);

  Shape shape;
  std::vector<Scalar> values;
};

/// `tensor({{1.0, 2.0}, {3.0, 4.0}})`. Real numbers give float32 and integers int64, unless told.
Tensor tensor(const Literal& literal, std::optional<DType> type = {});

/// Elements that are not set yet.
Tensor empty(const Shape& shape, DType type = kFloat32);

/// Every element the same. `full` takes its type from the value, unless told.
Tensor full(const Shape& shape, Scalar value, std::optional<DType> type = {});
Tensor zeros(const Shape& shape, DType type = kFloat32);
Tensor ones(const Shape& shape, DType type = kFloat32);

/// The `_like` factories take x's shape, type and memory order.
Tensor full_like(const Input& x, Scalar value);
Tensor zeros_like(const Input& x);
Tensor ones_like(const Input& x);

/// From `start` up to but not including `stop`: int64 if all three are integers, else float32.
Tensor arange(Scalar start, Scalar stop, Scalar step = 1, std::optional<DType> type = {});
Tensor arange(Scalar stop, std::optional<DType> type = {});

/// `count` evenly spaced values, both ends included.
Tensor linspace(double first, double last, int64_t count, DType type = kFloat32);

/// The identity matrix.
Tensor eye(int64_t size, DType type = kFloat32);

/// A 1-D copy of a vector, span or other sized range. The element type carries over; integers become int64.
template <class Range, Number Value = std::iter_value_t<decltype(std::begin(std::declval<const Range&>()))>>
Tensor tensor(const Range& values) {
  Tensor result = empty({std::size(values)}, dtype_of<Value>);
  with_type(result.dtype(), [&]<class T>() {
    T* element = result.mutable_data_ptr<T>();
    for (const auto value : values) *element++ = static_cast<T>(value);
  });
  return result;
}

namespace detail {
Tensor wrap_checked(void* data, std::size_t count, const Shape& shape, const Shape& strides, DType type);
}

/// A tensor on the caller's buffer, without a copy. The buffer must outlive the tensor and its views,
/// and the tape cannot see writes that bypass the tensor.
template <Element T, std::size_t kExtent>
Tensor from_blob(std::span<T, kExtent> buffer, const Shape& shape, const Shape& strides) {
  return detail::wrap_checked(buffer.data(), buffer.size(), shape, strides, dtype_of<T>);
}

/// The same for row-major elements.
template <Element T, std::size_t kExtent>
Tensor from_blob(std::span<T, kExtent> buffer, const Shape& shape) {
  require(static_cast<std::size_t>(shape.numel()) == buffer.size(), "from_blob: {} elements do not make the shape {}",
          buffer.size(), shape);
  return from_blob(buffer, shape, detail::contiguous_strides(shape));
}

}  // namespace backtape
