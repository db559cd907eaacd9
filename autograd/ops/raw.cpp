#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/raw.h>

#include <algorithm>
#include <array>

namespace backtape::detail {

void map_strided(const Tensor& out, const kernels::Map& function, Inputs inputs) {
  std::array<kernels::Array, kernels::kMaxArrays> arrays;
  arrays[0] = {data(out), out.strides(), out.dtype()};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& input = *inputs[i];
    arrays[i + 1] = {data(input), broadcast_strides(input.shape(), input.strides(), out.shape()), input.dtype()};
  }
  kernels::map(function, out.shape(), std::span(arrays).first(inputs.size() + 1));
}

Tensor allocate_result(DType type, Inputs inputs) {
  Shape shape = inputs[0]->shape();
  for (const Tensor* input : inputs.subspan(1)) shape = broadcast_shapes(shape, input->shape());
  for (const Tensor* input : inputs) {
    if (input->shape() != shape || extent(shape, input->strides()) < input->numel()) continue;
    if (input->is_contiguous()) break;
    return allocate(shape, strides_in_order(shape, memory_order(shape, input->strides())), type);
  }
  return allocate(shape, type);
}

void copy_into(const Tensor& to, const Tensor& from) {
  map_into(to, {to.dtype() == from.dtype() ? nullptr : kernels::of(from.dtype()).cast_to[to.dtype()]}, from);
}

void add_into(const Tensor& total, const Tensor& term) {
  const kernels::Map add{kernels::of(total.dtype()).binary[kernels::Binary::Add]};
  map_into(total, add, term.shape() == total.shape(), total, term);
}

Tensor safe_from(const Tensor& target, const Tensor& values) {
  const auto end_of = [](const Tensor& x) {
    return data(x) + extent(x.shape(), x.strides()) * element_size(x.dtype());
  };
  const bool overlap = std::less<>()(data(target), end_of(values)) && std::less<>()(data(values), end_of(target));
  return overlap ? copy_of(values) : values;
}

void write_into(const Tensor& target, const Tensor& values) {
  mark_changed(target);
  copy_into(target, safe_from(target, values));
}

Tensor lazy_zeros(const Shape& shape, DType type) {
  return alias(zeros({}, type), shape, Shape::filled(shape.size(), 0));
}

Tensor copy_of(const Tensor& x) { return map(x.dtype(), {}, x); }

Tensor row_major_copy(const Tensor& x) {
  Tensor copy = allocate(x.shape(), x.dtype());
  copy_into(copy, x);
  return copy;
}

Tensor in_order(const Tensor& x, const Shape& order) {
  const Shape strides = strides_in_order(x.shape(), order);
  bool already = true;
  for (int64_t axis = 0; axis < x.dim(); ++axis) already &= x.shape()[axis] == 1 || x.strides()[axis] == strides[axis];
  if (already) return x;
  Tensor result = allocate(x.shape(), strides, x.dtype());
  copy_into(result, x);
  return result;
}

Tensor row_major(const Tensor& x) { return x.is_contiguous() ? x : in_order(x, order_with_last(x.dim(), x.dim() - 1)); }

Shape order_with_last(int64_t rank, int64_t axis) {
  Shape order;
  for (int64_t other = 0; other < rank; ++other) {
    if (other != axis) order.push_back(other);
  }
  if (rank > 0) order.push_back(axis);
  return order;
}

Tensor view(const Tensor& x, const Shape& shape, const Shape& strides, int64_t offset) {
  Tensor result = alias(x, shape, strides, offset);
  tie_to_base(result, x);
  return result;
}

Tensor compact(const Tensor& x) {
  Shape shape = x.shape();
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    if (x.strides()[axis] == 0 && shape[axis] > 1) shape[axis] = 1;
  }
  return alias(x, shape, x.strides());
}

void require_floating(const Tensor& x) {
  require(is_floating(x.dtype()), "needs a float tensor, and got {} {}; convert it with to()", x.dtype(), x.shape());
}

void require_same_floating(const Tensor& x, const Tensor& other) {
  require_floating(x);
  if (!other.defined()) return;
  require(x.dtype() == other.dtype(), "the types of {} {} and {} {} differ; convert one with to()", x.dtype(),
          x.shape(), other.dtype(), other.shape());
}

}  // namespace backtape::detail
