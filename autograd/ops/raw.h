#pragma once

// What a primitive's `run` computes with: kernels applied to tensors, with nothing recorded.

#include <backtape/autograd/cpu/strided.h>
#include <backtape/autograd/dispatch.h>
#include <backtape/autograd/storage.h>

namespace backtape::detail {

void map_strided(const Tensor& out, const kernels::Map& function, Inputs inputs);

/// A tensor of the inputs' broadcast shape, laid out like the first of them that has all its elements.
Tensor allocate_result(DType type, Inputs inputs);

/// Computes `out` element by element from inputs that broadcast to its shape.
template <class... Each>
[[gnu::always_inline]] inline void map_into(const Tensor& out, const kernels::Map& function, bool have_its_shape,
                                            const Each&... inputs) {
  if (!have_its_shape || function.kernel == nullptr || !(out.is_contiguous() && ... && inputs.is_contiguous())) {
    return map_strided(out, function, std::array<const Tensor*, sizeof...(Each)>{&inputs...});
  }
  const kernels::Contiguous runs[] = {{data(out), out.dtype()}, {data(inputs), inputs.dtype()}...};
  kernels::map_contiguous(function, out.numel(), runs);
}

template <std::derived_from<Tensor>... Each>
void map_into(const Tensor& out, const kernels::Map& function, const Each&... inputs) {
  map_into(out, function, ((&inputs == &out || inputs.shape() == out.shape()) && ...), inputs...);
}

template <class... Each>
Tensor map(DType type, const kernels::Map& function, const Tensor& first, const Each&... others) {
  const Tensor* const list[] = {&first, &others...};
  const bool alike = first.is_contiguous() && ((others.shape() == first.shape()) && ...);
  Tensor result = alike ? allocate_as(first, type) : allocate_result(type, list);
  map_into(result, function, alike, first, others...);
  return result;
}

/// `map` for the one rule that reads an upstream gradient, which it overwrites if nothing else can see it.
inline Tensor map_over(const Tensor& grad, const kernels::Map& function, const Tensor& other) {
  if (!is_sole_owner(grad) || !is_dense(grad)) return map(grad.dtype(), function, grad, other);
  map_into(grad, function, grad, other);
  return grad;
}

/// Broadcasts and converts `from` into `to`. They must not overlap.
void copy_into(const Tensor& to, const Tensor& from);
void add_into(const Tensor& total, const Tensor& term);

/// The values, copied if writing to `target` could change them before they are read.
Tensor safe_from(const Tensor& target, const Tensor& values);
/// `copy_into` for tensors that may overlap, or may have been saved.
void write_into(const Tensor& target, const Tensor& values);

/// Zeros that take no memory until they are copied.
Tensor lazy_zeros(const Shape& shape, DType type);

/// A gapless copy, in x's memory order or row-major.
Tensor copy_of(const Tensor& x);
Tensor row_major_copy(const Tensor& x);

/// x itself, or a copy of its elements, with the axes in memory in the given order, or row-major.
Tensor in_order(const Tensor& x, const Shape& order);
Tensor row_major(const Tensor& x);

/// Row-major order, but with `axis` moved last.
Shape order_with_last(int64_t rank, int64_t axis);

/// A view: an alias that is tied to x's base, so that changes in place reach the base's history.
Tensor view(const Tensor& x, const Shape& shape, const Shape& strides, int64_t offset = 0);

/// x's distinct elements, without history: each axis that `expand` repeats has size 1 again.
Tensor compact(const Tensor& x);

/// A contiguous array seen as [outer, length, inner] around one axis.
struct AroundAxis {
  AroundAxis(const Shape& shape, int64_t axis)
      : outer(shape.part(0, axis).numel()), length(shape[axis]), inner(shape.part(axis + 1, shape.size()).numel()) {}
  int64_t outer;
  int64_t length;
  int64_t inner;
};

void require_floating(const Tensor& x);
/// Checks that an optional second tensor has x's float type.
void require_same_floating(const Tensor& x, const Tensor& other);

}  // namespace backtape::detail
