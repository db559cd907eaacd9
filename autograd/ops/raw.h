#pragma once

// What ops compute their values with: kernels applied to tensors, with nothing recorded.

#include <backtape/autograd/kernels/parallel.h>
#include <backtape/autograd/kernels/strided.h>
#include <backtape/autograd/tensor.h>

namespace backtape::detail {

void map_strided(const Tensor& out, const kernels::Map& function, std::span<const Tensor* const> inputs);

/// A tensor of the inputs' broadcast shape, laid out like the first of them that has all its elements.
Tensor allocate_result(DType type, std::span<const Tensor* const> inputs);

/// One call of the kernel on contiguous tensors of one shape, unless threads would be quicker.
template <class... Tensors>
bool map_at_once(const Tensor& out, const kernels::Map& function, const Tensors&... inputs) {
  if (out.numel() * function.cycles_per_8 >= 16 * kernels::kCyclesPerShare || function.kernel == nullptr) return false;
  const void* const arrays[] = {data(inputs)...};
  function.kernel(out.numel(), data(out), arrays, function.parameter);
  return true;
}

/// Computes `out` element by element from inputs that broadcast to its shape.
template <class... Tensors>
void map_into(const Tensor& out, const kernels::Map& function, const Tensors&... inputs) {
  const bool plain = out.is_contiguous() && ((inputs.is_contiguous() && inputs.shape() == out.shape()) && ...);
  const Tensor* const list[] = {&inputs...};
  if (!plain || !map_at_once(out, function, inputs...)) map_strided(out, function, list);
}

template <class... Tensors>
Tensor map(DType type, const kernels::Map& function, const Tensor& first, const Tensors&... others) {
  const Tensor* const list[] = {&first, &others...};
  const bool alike = first.is_contiguous() && ((others.shape() == first.shape()) && ...);
  Tensor result = alike ? allocate_as(first, type) : allocate_result(type, list);
  if (!alike || !(others.is_contiguous() && ...) || !map_at_once(result, function, first, others...)) {
    map_strided(result, function, list);
  }
  return result;
}

/// `map` for the one rule that reads an upstream gradient, which it overwrites if nothing else can see it.
template <class... Tensors>
Tensor map_over(const Tensor& grad, const kernels::Map& function, const Tensors&... others) {
  if (!grad.is_sole_owner() || !is_dense(grad)) return map(grad.dtype(), function, grad, others...);
  map_into(grad, function, grad, others...);
  return grad;
}

/// Broadcasts and converts `from` into `to`. They must not overlap.
void copy_into(const Tensor& to, const Tensor& from);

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

/// Within its scope, ops are an op's private arithmetic: nothing records, observes or audits them.
class [[nodiscard]] Unrecorded {
  NoGradGuard no_grad_;
  Override<Observer*> unobserved_{context.observer, nullptr};
  Override<RuleAudit*> unaudited_{context.audit, nullptr};
};

/// A contiguous array seen as [outer, length, inner] around one axis.
struct AroundAxis {
  AroundAxis(const Shape& shape, int64_t axis)
      : outer(shape.part(0, axis).numel()), length(shape[axis]), inner(shape.part(axis + 1, shape.size()).numel()) {}
  int64_t outer;
  int64_t length;
  int64_t inner;
};

/// The backward rule of an op that passes its gradient on as it is.
inline constexpr auto unchanged = [](const Tensor& grad) { return grad; };

void require_floating(const Tensor& x);
/// Checks that an optional second tensor has x's float type.
void require_same_floating(const Tensor& x, const Tensor& other);

}  // namespace backtape::detail
