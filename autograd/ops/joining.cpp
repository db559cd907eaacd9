#include <backtape/autograd/kernels/pool.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace backtape {
namespace {

/// x with zeros above a diagonal, or below it.
Tensor triangle(const char* name, const Input& x, int64_t diagonal, bool lower) {
  const OpScope scope(name, x.where);
  require(x.dim() >= 2, "needs a matrix or a batch of them, and got {}", x.shape());
  const int64_t rows = x.size(-2);
  const int64_t columns = x.size(-1);
  const int64_t size = element_size(x.dtype());
  diagonal = std::clamp(diagonal, -rows, columns);
  Tensor result = detail::row_major_copy(x);
  kernels::parallel_for(columns == 0 ? 0 : x.numel() / columns, x.numel() / 8, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t edge = std::clamp<int64_t>(row % rows + diagonal + (lower ? 1 : 0), 0, columns);
      std::memset(detail::data(result) + (row * columns + (lower ? edge : 0)) * size, 0,
                  (lower ? columns - edge : edge) * size);
    }
  });
  return detail::record_builtin(name, std::move(result),
                                wrt(x, [=](const Tensor& grad) { return triangle(name, grad, diagonal, lower); }));
}

pool::Vector<Tensor> parts_of(const Tensor& x, std::span<const int64_t> sizes, int64_t axis) {
  axis = detail::wrap_axis(axis, x.shape());
  pool::Vector<Tensor> parts;
  parts.reserve(sizes.size());
  int64_t start = 0;
  for (const int64_t size : sizes) {
    require(size >= 0 && size <= x.shape()[axis] - start, "a part of size {} at {} does not fit axis {} of {}", size,
            start, axis, x.shape());
    parts.push_back(detail::view(x, x.shape().with(axis, size), x.strides(), size > 0 ? start * x.strides()[axis] : 0));
    start += size;
  }
  require(start == x.shape()[axis], "the sizes add up to {}, which is not axis {} of {}", start, axis, x.shape());
  const Tensor* const inputs[] = {&x};
  detail::record_builtin_many("split", parts, inputs, [axis, count = parts.size()](BackwardStep& step) {
    pool::Vector<Tensor> grads(count);
    for (size_t i = 0; i < count; ++i) grads[i] = step.grad(i);
    step.give(0, cat(grads, axis));
  });
  return parts;
}

std::vector<Tensor> as_vector(pool::Vector<Tensor> parts) {
  return {std::make_move_iterator(parts.begin()), std::make_move_iterator(parts.end())};
}

}  // namespace

Tensor cat(ArrayRef<Tensor> tensors, Axis axis, Location where) {
  const OpScope scope("cat", where);
  require(!tensors.empty(), "needs at least one tensor");
  const Tensor& first = tensors[0];
  axis = detail::wrap_axis(axis, first.shape());
  DType type = kBool;
  pool::Vector<const Tensor*> inputs;
  pool::Vector<int64_t> starts = {0};
  for (const Tensor& part : tensors) {
    require(part.dim() == first.dim() && part.shape().with(axis, 0) == first.shape().with(axis, 0),
            "tensor {} has the shape {}, which does not join {} along axis {}", inputs.size(), part.shape(),
            first.shape(), axis);
    type = std::max(type, part.dtype());
    inputs.push_back(&part);
    starts.push_back(starts.back() + part.shape()[axis]);
  }
  const Shape shape = first.shape().with(axis, starts.back());
  Tensor result = detail::allocate(
      shape, detail::strides_in_order(shape, detail::memory_order(first.shape(), first.strides())), type);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].numel() == 0) continue;
    detail::copy_into(detail::alias(result, tensors[i].shape(), result.strides(), starts[i] * result.strides()[axis]),
                      tensors[i]);
  }
  detail::record_builtin_many("cat", {&result, 1}, inputs, [axis, starts = std::move(starts)](BackwardStep& step) {
    for (size_t i = 0; i + 1 < starts.size(); ++i) {
      if (step.needs(i)) step.give(i, slice(step.grad(), axis, starts[i], starts[i + 1]));
    }
  });
  return result;
}

Tensor stack(ArrayRef<Tensor> tensors, Axis axis, Location where) {
  const OpScope scope("stack", where);
  pool::Vector<Tensor> parts;
  parts.reserve(tensors.size());
  for (const Tensor& part : tensors) {
    require(part.shape() == tensors[0].shape(), "tensor {} has the shape {}, and the first {}", parts.size(),
            part.shape(), tensors[0].shape());
    parts.push_back(part.unsqueeze(axis));
  }
  return cat(parts, axis);
}

pool::Vector<Tensor> detail::equal_parts(const Tensor& x, int64_t count, int64_t axis) {
  return parts_of(x, pool::Vector<int64_t>(static_cast<size_t>(count), x.size(axis) / std::max<int64_t>(count, 1)),
                  axis);
}

pool::Vector<Tensor> detail::slices_of(const Tensor& x, int64_t axis) {
  pool::Vector<Tensor> parts = equal_parts(x, x.size(axis), axis);
  for (Tensor& part : parts) part = part.squeeze(axis);
  return parts;
}

std::vector<Tensor> split(const Input& x, const std::vector<int64_t>& sizes, Axis axis) {
  const OpScope scope("split", x.where);
  return as_vector(parts_of(x, sizes, axis));
}

std::vector<Tensor> split(const Input& x, std::initializer_list<int64_t> sizes, Axis axis) {
  return split(x, std::vector(sizes), axis);
}

std::vector<Tensor> split(const Input& x, int64_t size, Axis axis) {
  const OpScope scope("split", x.where);
  require(size > 0, "the size must be positive, and is {}", size);
  std::vector<int64_t> sizes(static_cast<size_t>(x.size(axis) / size), size);
  if (x.size(axis) % size != 0 || sizes.empty()) sizes.push_back(x.size(axis) % size);
  return split(x, sizes, axis);
}

std::vector<Tensor> chunk(const Input& x, int64_t count, Axis axis) {
  const OpScope scope("chunk", x.where);
  require(count > 0, "the count must be positive, and is {}", count);
  return split(x, std::max<int64_t>(detail::ceil_div(x.size(axis), count), 1), axis);
}

std::vector<Tensor> unbind(const Input& x, Axis axis) {
  const OpScope scope("unbind", x.where);
  return as_vector(detail::slices_of(x, axis));
}

Tensor pad(const Input& x, ArrayRef<int64_t> amounts, Scalar value) {
  const OpScope scope("pad", x.where);
  const int64_t pairs = std::ssize(amounts) / 2;
  require(amounts.size() % 2 == 0 && pairs <= x.dim(), "needs two amounts for each of the last axes of {}, and got {}",
          x.shape(), amounts.size());
  Shape shape = x.shape();
  Shape starts = Shape::filled(x.dim(), 0);
  Tensor inside = detail::alias(x, x.shape(), x.strides());
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t axis = x.dim() - 1 - pair;
    const int64_t before = amounts[2 * pair];
    const int64_t after = amounts[2 * pair + 1];
    const int64_t begin = std::max<int64_t>(-before, 0);
    const int64_t end = shape[axis] + std::min<int64_t>(after, 0);
    require(begin <= end, "cropping by {} and {} leaves less than nothing of axis {} of {}", -before, -after, axis,
            x.shape());
    inside = slice(inside, axis, begin, end);
    starts[axis] = std::max<int64_t>(before, 0);
    shape[axis] += before + after;
  }
  shape.numel();  // refuses huge sizes before strides are formed
  const Shape strides = detail::strides_in_order(shape, detail::memory_order(x.shape(), x.strides()));
  Tensor result = detail::alias(full({shape.numel()}, value, x.dtype()), shape, strides);
  if (inside.numel() > 0) {
    const int64_t offset = std::inner_product(starts.begin(), starts.end(), strides.begin(), int64_t{0});
    detail::copy_into(detail::alias(result, inside.shape(), strides, offset), inside);
  }
  pool::Vector<int64_t> undone(amounts.size());
  std::ranges::transform(amounts, undone.begin(), std::negate());
  return detail::record_builtin("pad", std::move(result),
                                wrt(x, [undone = std::move(undone)](const Tensor& grad) { return pad(grad, undone); }));
}

Tensor flip(const Input& x, const Shape& axes) {
  const OpScope scope("flip", x.where);
  // The copy reads x backwards, from its far end.
  const Tensor source = detail::is_dense(x) ? x.detach() : detail::copy_of(x);
  kernels::Array reversed{detail::data(source), source.strides(), x.dtype()};
  Shape named = Shape::filled(x.dim(), 0);
  for (const int64_t given : axes) {
    const int64_t axis = detail::wrap_axis(given, x.shape());
    require(named[axis]++ == 0, "the axes {} name one twice for the shape {}", axes, x.shape());
    if (x.numel() > 0) reversed.data += (x.shape()[axis] - 1) * reversed.strides[axis] * element_size(x.dtype());
    reversed.strides[axis] *= -1;
  }
  Tensor result = detail::allocate_as(source, x.dtype());
  kernels::map({}, x.shape(), std::array{kernels::Array{detail::data(result), result.strides(), x.dtype()}, reversed});
  return detail::record_builtin("flip", std::move(result),
                                wrt(x, [axes](const Tensor& grad) { return flip(grad, axes); }));
}

Tensor tril(const Input& x, int64_t diagonal) { return triangle("tril", x, diagonal, true); }
Tensor triu(const Input& x, int64_t diagonal) { return triangle("triu", x, diagonal, false); }

}  // namespace backtape
