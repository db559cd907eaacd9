#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/region.h>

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

struct ReshapeRule {
  Shape from;

  void operator()(BackwardStep& step) const { step.give(0, reshape(step.grad(), from)); }
  bool locate(detail::Region& box) const {
    const auto long_axes = [](const Shape& shape) {
      Shape sizes;
      for (const int64_t size : shape) {
        if (size != 1) sizes.push_back(size);
      }
      return sizes;
    };
    // Row-major places stay the same, but a range may now run over the end of an axis.
    if (box.shape.numel() > 1 && long_axes(from).size() > 1 && long_axes(from) != long_axes(box.whole)) return false;
    box.whole = from;
    return true;
  }
};

struct PermuteRule {
  Shape inverse;

  void operator()(BackwardStep& step) const { step.give(0, permute(step.grad(), inverse)); }
  bool locate(detail::Region& box) const {
    detail::Region all{{}, {}, box.whole, detail::strides_in_order(box.whole, inverse)};
    for (const int64_t axis : inverse) all.whole.push_back(box.whole[axis]);
    box = box.within(all);
    return true;
  }
};

/// Records the view of x that `box` describes for any strides of x.
Tensor record_box(const char* name, const Tensor& x, const auto& box) {
  const detail::Region own = box(x.strides());
  Tensor result = detail::view(x, own.shape, own.strides, own.offset);
  const Tensor* const inputs[] = {&x};
  if (detail::wants_entry({&result, 1}, inputs)) {
    detail::add_entry(name, {&result, 1}, inputs, detail::RegionRule{box(detail::contiguous_strides(x.shape()))});
  }
  return result;
}

/// A row-major copy. If it was we who chose x's memory order, PyTorch's would be row-major and need no copy.
Tensor copy_in_place_of_view(const Tensor& x, bool is_users_call) {
  Tensor copy = detail::row_major_copy(x);
  const detail::TensorImpl& base = x.impl().base ? *x.impl().base.get() : x.impl();
  if (is_users_call && !base.contiguous) detail::stand_in_for_view(copy, x);
  return copy;
}

Tensor reshaped(const Tensor& x, const Shape& shape, bool is_users_call) {
  const std::optional<Shape> strides = strides_for(x, shape);
  Tensor result =
      strides ? detail::view(x, shape, *strides)
              : detail::alias(copy_in_place_of_view(x, is_users_call), shape, detail::contiguous_strides(shape));
  return detail::record_builtin("reshape", std::move(result), {&x}, ReshapeRule{x.shape()});
}

}  // namespace

Tensor reshape(const Input& x, const Shape& sizes) {
  const OpScope scope("reshape", x.where);
  return reshaped(x, with_inferred_size(x.shape(), sizes), scope.is_outermost());
}

Tensor flatten(const Input& x, Axis first, Axis last) {
  const OpScope scope("flatten", x.where);
  if (x.dim() == 0) return flatten(reshape(x, {1}), first, last);
  const int64_t begin = wrap_axis(first, x.shape());
  const int64_t end = wrap_axis(last, x.shape()) + 1;
  require(begin < end, "axis {} comes after axis {} in {}", first, last, x.shape());
  Shape shape = x.shape().with(begin, x.shape().part(begin, end).numel());
  for (int64_t axis = end - 1; axis > begin; --axis) shape = shape.without(axis);
  return reshaped(x, shape, scope.is_outermost());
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
  return detail::record_builtin("permute", detail::view(x, shape, strides), {&x}, PermuteRule{inverse});
}

Tensor transpose(const Input& x, Axis a, Axis b) {
  const OpScope scope("transpose", x.where);
  const auto swapped = [i = wrap_axis(a, x.shape()), j = wrap_axis(b, x.shape())](Shape list) {
    std::swap(list[i], list[j]);
    return list;
  };
  return detail::record_builtin("transpose", detail::view(x, swapped(x.shape()), swapped(x.strides())), {&x},
                                PermuteRule{swapped(detail::order_with_last(x.dim(), x.dim() - 1))});
}

Tensor squeeze(const Input& x, std::optional<Axis> axis) {
  const OpScope scope("squeeze", x.where);
  const int64_t only = axis ? wrap_axis(*axis, x.shape(), x.dim() == 0 ? 1 : 0) : -1;
  Shape shape;
  for (int64_t i = 0; i < x.dim(); ++i) {
    if (x.shape()[i] != 1 || (axis && i != only)) shape.push_back(x.shape()[i]);
  }
  return reshape(x, shape);
}

Tensor unsqueeze(const Input& x, Axis axis) {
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
  return detail::record_builtin(
      "expand", detail::view(x, shape, detail::broadcast_strides(x.shape(), x.strides(), shape)), wrt(x, unchanged));
}

Tensor slice(const Input& x, Axis axis, std::optional<int64_t> start, std::optional<int64_t> stop, int64_t step) {
  const OpScope scope("slice", x.where);
  require(step > 0, "the step must be positive, and is {}; flip reverses an axis", step);
  axis = wrap_axis(axis, x.shape());
  const int64_t size = x.shape()[axis];
  const auto bounded = [size](int64_t index) { return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size); };
  const int64_t begin = bounded(start.value_or(0));
  const int64_t end = std::max(begin, bounded(stop.value_or(size)));
  step = std::min(step, size + 1);
  return record_box("slice", x, [&](const Shape& strides) -> detail::Region {
    return {x.shape(),
            {},
            x.shape().with(axis, detail::ceil_div(end - begin, step)),
            strides.with(axis, strides[axis] * step),
            begin < end ? begin * strides[axis] : 0};
  });
}

Tensor select(const Input& x, Axis axis, Integer index) {
  const OpScope scope("select", x.where);
  axis = wrap_axis(axis, x.shape());
  const int64_t size = x.shape()[axis];
  require(index >= -size && index < size, "index {} is out of range for axis {} of {}", index, axis, x.shape());
  return record_box("select", x, [&](const Shape& strides) -> detail::Region {
    return {x.shape(),
            {},
            x.shape().without(axis),
            strides.without(axis),
            (index + (index < 0 ? size : 0)) * strides[axis]};
  });
}

Tensor contiguous(const Input& x) {
  const OpScope scope("contiguous", x.where);
  if (x.is_contiguous()) return x;
  return detail::record_builtin("contiguous", copy_in_place_of_view(x, scope.is_outermost()), wrt(x, unchanged));
}

Tensor clone(const Input& x) {
  const OpScope scope("clone", x.where);
  return detail::record_builtin("clone", detail::copy_of(x), wrt(x, unchanged));
}

Tensor to(const Input& x, DType type) {
  const OpScope scope("to", x.where);
  if (x.dtype() == type) return x;
  return detail::record_builtin("to", detail::map(type, {kernels::of(x.dtype()).cast_to[type]}, x), wrt(x, unchanged));
}

Tensor Tensor::reshape(const Shape& sizes, Location where) const { return backtape::reshape({*this, where}, sizes); }
Tensor Tensor::flatten(Axis first, Axis last, Location where) const {
  return backtape::flatten({*this, where}, first, last);
}
Tensor Tensor::transpose(Axis a, Axis b, Location where) const { return backtape::transpose({*this, where}, a, b); }
Tensor Tensor::mT(Location where) const { return transpose(-2, -1, where); }
Tensor Tensor::permute(const Shape& axes, Location where) const { return backtape::permute({*this, where}, axes); }
Tensor Tensor::squeeze(Axis axis, Location where) const { return backtape::squeeze({*this, where}, axis); }
Tensor Tensor::unsqueeze(Axis axis, Location where) const { return backtape::unsqueeze({*this, where}, axis); }
Tensor Tensor::expand(const Shape& sizes, Location where) const { return backtape::expand({*this, where}, sizes); }
Tensor Tensor::contiguous(Location where) const { return backtape::contiguous({*this, where}); }
Tensor Tensor::clone(Location where) const { return backtape::clone({*this, where}); }
Tensor Tensor::to(DType type, Location where) const { return backtape::to({*this, where}, type); }

}  // namespace backtape
