#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

#include <algorithm>

namespace backtape {
namespace {

using detail::unchanged;
using detail::wrap_axis;

Shape with_inferred_size(const Shape& from, Shape sizes) {
  const Shape asked = sizes;
  int64_t* const unknown = std::ranges::find(sizes, -1);
  if (unknown != sizes.end()) {
    *unknown = 1;
    const int64_t others = std::ranges::count(sizes, -1) == 0 ? sizes.numel() : 0;
    require(others > 0, "cannot tell what -1 stands for in reshaping {} to {}", from, asked);
    *unknown = from.numel() / others;
  }
  require(sizes.numel() == from.numel(), "cannot reshape {} to {}", from, asked);
  return sizes;
}

/// Strides that show x in another shape, if each run of axes that is merged or split is evenly spaced.
std::optional<Shape> strides_for(const Tensor& x, const Shape& sizes) {
  Shape strides = detail::contiguous_strides(sizes);
  if (x.is_contiguous()) return strides;
  int64_t old_axis = x.dim() - 1;
  int64_t stride = 1;
  int64_t available = 1;  // elements of the current run that no new axis has taken
  for (int64_t axis = sizes.size() - 1; axis >= 0; --axis) {
    for (; available % sizes[axis] != 0; --old_axis) {
      if (x.shape()[old_axis] == 1) continue;
      if (available == 1) stride = x.strides()[old_axis];
      if (x.strides()[old_axis] != stride * available) return std::nullopt;
      available *= x.shape()[old_axis];
    }
    strides[axis] = stride;
    stride *= sizes[axis];
    available /= sizes[axis];
  }
  return strides;
}

/// Records a view of part of x. Its gradient is zeros, with the upstream gradient in that part.
template <class Part>
Tensor record_part(const char* name, const Tensor& x, Tensor result, Part part) {
  return record(name, std::move(result), wrt(x, [shape = x.shape(), part](const Tensor& grad) {
                  Tensor whole = zeros(shape, grad.dtype());
                  part(whole).copy_(grad);
                  return whole;
                }));
}

}  // namespace

Tensor reshape(const Input& x, const Shape& sizes) {
  const OpScope scope("reshape", x.where);
  const Shape shape = with_inferred_size(x.shape(), sizes);
  const std::optional<Shape> strides = strides_for(x, shape);
  Tensor result = strides ? detail::view(x, shape, *strides)
                          : detail::alias(detail::row_major(x), shape, detail::contiguous_strides(shape));
  return record("reshape", std::move(result),
                wrt(x, [from = x.shape()](const Tensor& grad) { return reshape(grad, from); }));
}

Tensor flatten(const Input& x, int64_t first, int64_t last) {
  const OpScope scope("flatten", x.where);
  if (x.dim() == 0) return flatten(reshape(x, {1}), first, last);
  const int64_t begin = wrap_axis(first, x.shape());
  const int64_t end = wrap_axis(last, x.shape()) + 1;
  require(begin < end, "axis {} comes after axis {} in {}", first, last, x.shape());
  Shape shape = x.shape().with(begin, x.shape().part(begin, end).numel());
  for (int64_t axis = end - 1; axis > begin; --axis) shape = shape.without(axis);
  return reshape(x, shape);
}

Tensor permute(const Input& x, const Shape& axes) {
  const OpScope scope("permute", x.where);
  require(axes.size() == x.dim(), "{} does not name each axis of {} once", axes, x.shape());
  Shape shape;
  Shape strides;
  Shape inverse = Shape::filled(x.dim(), -1);
  for (const int64_t named : axes) {
    const int64_t axis = wrap_axis(named, x.shape());
    require(inverse[axis] < 0, "{} does not name each axis of {} once", axes, x.shape());
    inverse[axis] = shape.size();
    shape.push_back(x.shape()[axis]);
    strides.push_back(x.strides()[axis]);
  }
  return record("permute", detail::view(x, shape, strides),
                wrt(x, [inverse](const Tensor& grad) { return permute(grad, inverse); }));
}

Tensor transpose(const Input& x, int64_t a, int64_t b) {
  const OpScope scope("transpose", x.where);
  const auto swapped = [i = wrap_axis(a, x.shape()), j = wrap_axis(b, x.shape())](Shape list) {
    std::swap(list[i], list[j]);
    return list;
  };
  return record("transpose", detail::view(x, swapped(x.shape()), swapped(x.strides())),
                wrt(x, [a, b](const Tensor& grad) { return transpose(grad, a, b); }));
}

Tensor squeeze(const Input& x, std::optional<int64_t> axis) {
  const OpScope scope("squeeze", x.where);
  const int64_t only = axis ? wrap_axis(*axis, x.shape(), x.dim() == 0 ? 1 : 0) : -1;
  Shape shape;
  for (int64_t i = 0; i < x.dim(); ++i) {
    if (x.shape()[i] != 1 || (axis && i != only)) shape.push_back(x.shape()[i]);
  }
  return reshape(x, shape);
}

Tensor unsqueeze(const Input& x, int64_t axis) {
  const OpScope scope("unsqueeze", x.where);
  return reshape(x, x.shape().inserted(wrap_axis(axis, x.shape(), 1), 1));
}

Tensor expand(const Input& x, const Shape& sizes) {
  const OpScope scope("expand", x.where);
  Shape shape = sizes;
  for (int64_t back = 1; back <= std::min(x.dim(), shape.size()); ++back) {
    if (shape[shape.size() - back] == -1) shape[shape.size() - back] = x.size(-back);
  }
  shape.numel();  // refuses negative and huge sizes
  return record("expand", detail::view(x, shape, detail::broadcast_strides(x.shape(), x.strides(), shape)),
                wrt(x, unchanged));
}

Tensor slice(const Input& x, int64_t axis, std::optional<int64_t> start, std::optional<int64_t> stop, int64_t step) {
  const OpScope scope("slice", x.where);
  require(step > 0, "the step must be positive, and is {}; flip reverses an axis", step);
  axis = wrap_axis(axis, x.shape());
  const int64_t size = x.shape()[axis];
  const auto bounded = [size](int64_t index) { return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size); };
  const int64_t begin = bounded(start.value_or(0));
  const int64_t end = std::max(begin, bounded(stop.value_or(size)));
  step = std::min(step, size + 1);
  const int64_t stride = x.strides()[axis];
  Tensor result = detail::view(x, x.shape().with(axis, detail::ceil_div(end - begin, step)),
                               x.strides().with(axis, stride * step), begin < end ? begin * stride : 0);
  return record_part("slice", x, std::move(result),
                     [=](const Tensor& whole) { return slice(whole, axis, begin, end, step); });
}

Tensor select(const Input& x, int64_t axis, int64_t index) {
  const OpScope scope("select", x.where);
  axis = wrap_axis(axis, x.shape());
  const int64_t size = x.shape()[axis];
  require(index >= -size && index < size, "index {} is out of range for axis {} of {}", index, axis, x.shape());
  const int64_t offset = (index < 0 ? index + size : index) * x.strides()[axis];
  return record_part("select", x, detail::view(x, x.shape().without(axis), x.strides().without(axis), offset),
                     [=](const Tensor& whole) { return select(whole, axis, index); });
}

Tensor contiguous(const Input& x) {
  const OpScope scope("contiguous", x.where);
  if (x.is_contiguous()) return x;
  return record("contiguous", detail::row_major(x), wrt(x, unchanged));
}

Tensor clone(const Input& x) {
  const OpScope scope("clone", x.where);
  return record("clone", detail::copy_of(x), wrt(x, unchanged));
}

Tensor to(const Input& x, DType type) {
  const OpScope scope("to", x.where);
  if (x.dtype() == type) return x;
  return record("to", detail::map(type, {kernels::of(x.dtype()).cast_to[type]}, x), wrt(x, unchanged));
}

Tensor Tensor::reshape(const Shape& sizes, Location where) const { return backtape::reshape({*this, where}, sizes); }
Tensor Tensor::flatten(int64_t first, int64_t last, Location where) const {
  return backtape::flatten({*this, where}, first, last);
}
Tensor Tensor::transpose(int64_t a, int64_t b, Location where) const {
  return backtape::transpose({*this, where}, a, b);
}
Tensor Tensor::mT(Location where) const { return transpose(-2, -1, where); }
Tensor Tensor::permute(const Shape& axes, Location where) const { return backtape::permute({*this, where}, axes); }
Tensor Tensor::squeeze(int64_t axis, Location where) const { return backtape::squeeze({*this, where}, axis); }
Tensor Tensor::unsqueeze(int64_t axis, Location where) const { return backtape::unsqueeze({*this, where}, axis); }
Tensor Tensor::expand(const Shape& sizes, Location where) const { return backtape::expand({*this, where}, sizes); }
Tensor Tensor::contiguous(Location where) const { return backtape::contiguous({*this, where}); }
Tensor Tensor::clone(Location where) const { return backtape::clone({*this, where}); }
Tensor Tensor::to(DType type, Location where) const { return backtape::to({*this, where}, type); }

}  // namespace backtape
