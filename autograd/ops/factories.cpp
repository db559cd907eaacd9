#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/raw.h>

#include <algorithm>
#include <cmath>

namespace backtape {
namespace {

using namespace detail;

/// Fills a gapless tensor.
Tensor filled(Tensor result, Scalar value) {
  alignas(8) std::byte element[8];
  value.store(result.dtype(), result.numel() == 1 ? data(result) : element);
  if (result.numel() == 1) return result;
  const int64_t size = element_size(result.dtype());
  parallel_for(result.numel(), result.nbytes() / 32, [&](int64_t begin, int64_t end) {
    kernels::of(result.dtype()).copy(1, end - begin, {data(result) + begin * size}, {element, 0, 0});
  });
  return result;
}

Tensor generated(int64_t count, DType type, const auto& value_at) {
  Tensor result = allocate({count}, type);
  if (count == 0) return result;
  Scalar(value_at(0)).store(type, data(result));  // the ends show whether all values fit
  Scalar(value_at(count - 1)).store(type, data(result));
  with_type(type, [&]<class T>() {
    T* const values = data<T>(result);
    for (int64_t i = 0; i < count; ++i) values[i] = static_cast<T>(value_at(i));
  });
  return result;
}

}  // namespace

Literal::Literal(std::initializer_list<Literal> items) {
  if (items.size() > 0) shape = items.begin()->shape;
  for (const Literal& item : items) {
    require(item.shape == shape, "tensor: the rows differ in shape: {} and {}", shape, item.shape);
    values.insert(values.end(), item.values.begin(), item.values.end());
  }
  shape = shape.inserted(0, std::ssize(items));
}

Tensor tensor(const Literal& literal, std::optional<DType> type) {
  DType widest = literal.values.empty() ? kFloat32 : kBool;
  for (const Scalar& value : literal.values) widest = std::max(widest, value.dtype());
  Tensor result = allocate(literal.shape, type.value_or(widest));
  std::byte* element = data(result);
  for (const Scalar& value : literal.values) {
    value.store(result.dtype(), std::exchange(element, element + element_size(result.dtype())));
  }
  return result;
}

Tensor full(const Shape& shape, Scalar value, std::optional<DType> type) {
  return filled(allocate(shape, type.value_or(value.dtype())), value);
}

Tensor empty(const Shape& shape, DType type) { return allocate(shape, type); }
Tensor zeros(const Shape& shape, DType type) { return full(shape, 0, type); }
Tensor ones(const Shape& shape, DType type) { return full(shape, 1, type); }

Tensor full_like(const Input& x, Scalar value) {
  const Tensor* const model[] = {&x};
  return filled(allocate_result(x.dtype(), model), value);
}

Tensor zeros_like(const Input& x) { return full_like(x, 0); }
Tensor ones_like(const Input& x) { return full_like(x, 1); }

Tensor arange(Scalar start, Scalar stop, Scalar step, std::optional<DType> type) {
  const double steps = std::ceil((stop.real() - start.real()) / step.real());
  require(steps >= 0 && steps < 0x1p56, "arange: steps of {} do not lead from {} to {}", step.real(), start.real(),
          stop.real());
  const auto count = static_cast<int64_t>(steps);
  if (std::max({start.dtype(), stop.dtype(), step.dtype()}) == kFloat32) {
    return generated(count, type.value_or(kFloat32),
                     [&](int64_t i) { return start.real() + static_cast<double>(i) * step.real(); });
  }
  int64_t first = 0;
  int64_t last = 0;
  int64_t stride = 0;
  start.store(kInt64, &first);
  stop.store(kInt64, &last);
  step.store(kInt64, &stride);
  return generated((last - first + stride - (stride > 0 ? 1 : -1)) / stride, type.value_or(kInt64),
                   [&](int64_t i) { return first + i * stride; });
}

Tensor arange(Scalar stop, std::optional<DType> type) { return arange(0, stop, 1, type); }

Tensor linspace(double first, double last, int64_t count, DType type) {
  const auto intervals = static_cast<double>(std::max<int64_t>(count - 1, 1));
  return generated(count, type, [&](int64_t i) {
    // Dividing last keeps a whole number whole, where a hair less would be cut down.
    if (!is_floating(type) && (i == 0 || i < count - 1))
      return first + (last - first) * static_cast<double>(i) / intervals;
    return std::lerp(first, last, static_cast<double>(i) / intervals);
  });
}

Tensor eye(int64_t size, DType type) {
  Tensor result = zeros({size, size}, type);
  copy_into(alias(result, {size}, {size + 1}), ones({}, type));
  return result;
}

Tensor detail::wrap_checked(void* data, std::size_t count, const Shape& shape, const Shape& strides, DType type) {
  const auto available = static_cast<int64_t>(count);
  require(strides.size() == shape.size() && std::ranges::all_of(strides, [](int64_t step) { return step >= 0; }),
          "from_blob: the shape {} needs one stride of at least 0 for each axis, and got {}", shape, strides);
  double last = 0;  // as a double, which huge strides cannot overflow
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    last += static_cast<double>(shape[axis] - 1) * static_cast<double>(strides[axis]);
  }
  require(shape.numel() == 0 || last < static_cast<double>(available),
          "from_blob: the shape {} with strides {} reaches beyond the buffer's {} elements", shape, strides, count);
  return borrow(data, shape, strides, type);
}

}  // namespace backtape
