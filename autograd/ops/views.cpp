#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/region.h>

#include <algorithm>

namespace backtape {
namespace {

using namespace detail;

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
  Shape strides = contiguous_strides(sizes);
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

/// A view if the strides allow, or else a copy.
struct Reshape {
  static constexpr kinds::Rearrangement kind{"reshape"};
  Shape shape;

  Tensor run(const Tensor& x) const {
    const std::optional<Shape> strides = strides_for(x, shape);
    return strides ? view(x, shape, *strides) : alias(row_major_copy(x), shape, contiguous_strides(shape));
  }
  static void transpose(ReverseStep& step) { step.give(0, reshape(step.grad(), step.input_shape(0))); }
  static bool locate(Region& box, const Shape& input) {
    const auto long_axes = [](const Shape& all) {
      Shape sizes;
      for (const int64_t size : all) {
        if (size != 1) sizes.push_back(size);
      }
      return sizes;
    };
    // Row-major places stay the same, but a range may now run over the end of an axis.
    if (box.shape.numel() > 1 && long_axes(input).size() > 1 && long_axes(input) != long_axes(box.whole)) return false;
    box.whole = input;
    return true;
  }
  Reshape batched(int64_t size) const { return {shape.inserted(0, size)}; }
  auto attributes() const { return std::tie(shape); }
};

struct Permute {
  static constexpr kinds::Rearrangement kind{"permute"};
  Shape axes;

  Shape permuted(const Shape& list) const {
    Shape result;
    for (const int64_t axis : axes) result.push_back(list[axis]);
    return result;
  }
  Tensor run(const Tensor& x) const { return view(x, permuted(x.shape()), permuted(x.strides())); }
  void transpose(ReverseStep& step) const {
    Permute inverse = *this;
    for (int64_t i = 0; i < axes.size(); ++i) inverse.axes[axes[i]] = i;
    step.give(0, dispatch(inverse, step.grad()));
  }
  bool locate(Region& box, const Shape& input) const {
    box = box.within({input, {}, box.whole, permuted(contiguous_strides(input))});
    return true;
  }
  Permute batched(int64_t /*size*/) const { return {after_batch(axes).inserted(0, 0)}; }
  auto attributes() const { return std::tie(axes); }
};

struct Expand {
  static constexpr kinds::Rearrangement kind{"expand"};
  Shape shape;

  Tensor run(const Tensor& x) const { return view(x, shape, broadcast_strides(x.shape(), x.strides(), shape)); }
  static void transpose(ReverseStep& step) { step.give(0, step.grad()); }  // the sweep sums it
  Tensor batch(const BatchStep& step) const {
    return dispatch(Expand{shape.inserted(0, step.size)}, step.aligned(0, shape.size()));
  }
  auto attributes() const { return std::tie(shape); }
};

/// Python's `start:stop:step` along an axis, whatever its size. Without a stop there is one index, and the axis goes.
struct Narrow {
  static constexpr kinds::Rearrangement kind{"slice"};
  int64_t axis, start, step;
  std::optional<int64_t> stop;

  Region region(const Shape& shape, const Shape& strides) const {
    const int64_t size = shape[axis];
    const auto bounded = [size](int64_t at) { return std::clamp<int64_t>(at < 0 ? at + size : at, 0, size); };
    const int64_t offset = bounded(start) * strides[axis];
    if (!stop) return {shape, {}, shape.without(axis), strides.without(axis), offset};
    const int64_t stride = std::min(step, size + 1);
    const int64_t length = ceil_div(std::max<int64_t>(bounded(*stop) - bounded(start), 0), stride);
    return {shape, {}, shape.with(axis, length), strides.with(axis, strides[axis] * stride), length == 0 ? 0 : offset};
  }
  Tensor run(const Tensor& x) const {
    const Region own = region(x.shape(), x.strides());
    return view(x, own.shape, own.strides, own.offset);
  }
  void transpose(ReverseStep& call) const {
    call.give_part(0, {region(call.input_shape(0), contiguous_strides(call.input_shape(0))), call.grad()});
  }
  bool locate(Region& box, const Shape& input) const {
    box = box.within(region(input, contiguous_strides(input)));
    return true;
  }
  Narrow batched(int64_t /*size*/) const { return {axis + 1, start, step, stop}; }
  auto attributes() const {
    return std::tuple(axis, start, step, stop == INT64_MAX ? INFINITY : std::optional<double>(stop));
  }
};

struct Unfold {
  static constexpr kinds::Rearrangement kind{"unfold"};
  int64_t axis, size, step;

  Tensor run(const Tensor& x) const {
    const int64_t stride = x.strides()[axis];
    return view(x, x.shape().with(axis, (x.size(axis) - size) / step + 1).inserted(x.dim(), size),
                x.strides().with(axis, step * stride).inserted(x.dim(), stride));
  }
  void transpose(ReverseStep& call) const {
    const Tensor& g = call.grad();
    const Tensor places = (step * arange(g.size(axis)).unsqueeze(1) + arange(size)).flatten();
    call.give(0, index_add(lazy_zeros(call.input_shape(0), g.dtype()), axis, places,
                           moved_axis(g, g.dim() - 1, axis + 1).flatten(axis, axis + 1)));
  }
  Unfold batched(int64_t /*size*/) const { return {axis + 1, size, step}; }
  auto attributes() const { return std::tie(axis, size, step); }
};

/// A gapless copy in any type, in x's memory order or row-major.
struct Copy {
  kinds::Linear kind;
  DType type;
  bool is_row_major = false;

  Tensor run(const Tensor& x) const {
    if (is_row_major) return row_major_copy(x);
    return x.dtype() == type ? copy_of(x) : map(type, {kernels::of(x.dtype()).cast_to[type]}, x);
  }
  static void transpose(ReverseStep& step) { step.give(0, step.grad()); }
  static Values batch(const BatchStep& step) { return batch_unchanged(step); }
  Formula formula(DType from) const { return {{kernels::of(from).cast_to[type]}, kernels::Opcode::Same}; }
  auto attributes() const { return std::tie(type, is_row_major); }
};

struct Detach {
  static constexpr kinds::Constant kind{"detach"};
  static Tensor run(const Tensor& x) { return alias(x); }
  static Values batch(const BatchStep& step) { return batch_unchanged(step); }
  static Formula formula(DType type) { return {{kernels::of(type).cast_to[type]}, kernels::Opcode::Same}; }
};

/// If it was we who chose x's memory order, PyTorch's would be row-major, and a copy here would be a view there.
Tensor as_pytorch_would(Tensor result, const Tensor& x, const OpScope& scope) {
  const TensorImpl& base = x.impl().base ? *x.impl().base.get() : x.impl();
  if (!base.contiguous && scope.is_outermost() && !share_storage(result, x)) stand_in_for_view(result, x);
  return result;
}

}  // namespace

Tensor reshape(const Input& x, const Shape& sizes) {
  const OpScope scope("reshape", x.where);
  return as_pytorch_would(dispatch(Reshape{with_inferred_size(x.shape(), sizes)}, x), x, scope);
}

Tensor flatten(const Input& x, Axis first, Axis last) {
  const OpScope scope("flatten", x.where);
  if (x.dim() == 0) return flatten(reshape(x, {1}), first, last);
  const int64_t begin = wrap_axis(first, x.shape());
  const int64_t end = wrap_axis(last, x.shape()) + 1;
  require(begin < end, "axis {} comes after axis {} in {}", first, last, x.shape());
  Shape shape = x.shape().with(begin, x.shape().part(begin, end).numel());
  for (int64_t axis = end - 1; axis > begin; --axis) shape = shape.without(axis);
  return as_pytorch_would(dispatch(Reshape{shape}, x), x, scope);
}

Tensor permute(const Input& x, const Shape& axes) {
  const OpScope scope("permute", x.where);
  Shape order;
  for (const int64_t axis : axes) order.push_back(wrap_axis(axis, x.shape()));
  const Shape all = order_with_last(x.dim(), x.dim() - 1);
  require(std::ranges::is_permutation(order, all), "{} does not name each axis of {} once", axes, x.shape());
  return dispatch(Permute{order}, x);
}

Tensor transpose(const Input& x, Axis a, Axis b) {
  const OpScope scope("transpose", x.where);
  Permute op{order_with_last(x.dim(), x.dim() - 1)};
  std::swap(op.axes[wrap_axis(a, x.shape())], op.axes[wrap_axis(b, x.shape())]);
  return dispatch(op, x);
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
  shape.numel();                                                            // refuses negative and huge sizes
  if (is_transforming()) broadcast_strides(x.shape(), x.strides(), shape);  // while the axes are the user's
  return dispatch(Expand{shape}, x);
}

Tensor unexpanded(const Input& x) {
  Tensor result = x;
  for (int64_t axis = 0; axis < x.dim() && !x.requires_grad() && !is_wrapped(x); ++axis) {
    if (x.strides()[axis] == 0 && x.size(axis) > 1) result = slice({result, x.where}, axis, 0, 1);
  }
  return result;
}

Tensor slice(const Input& x, Axis axis, std::optional<int64_t> start, std::optional<int64_t> stop, int64_t step) {
  const OpScope scope("slice", x.where);
  require(step > 0, "the step must be positive, and is {}; flip reverses an axis", step);
  return dispatch(Narrow{wrap_axis(axis, x.shape()), start.value_or(0), step, stop.value_or(INT64_MAX)}, x);
}

Tensor select(const Input& x, Axis axis, Integer index) {
  const OpScope scope("select", x.where);
  axis = wrap_axis(axis, x.shape());
  const int64_t size = x.shape()[axis];
  require(index >= -size && index < size, "index {} is out of range for axis {} of {}", index, axis, x.shape());
  return dispatch(Narrow{axis, index, 1, {}}, x);
}

Tensor narrow(const Input& x, Axis axis, Integer start, Integer length) {
  const OpScope scope("narrow", x.where);
  const int64_t size = x.shape()[wrap_axis(axis, x.shape())];
  const int64_t first = start + (start < 0 ? size : 0);
  require(first >= 0 && length >= 0 && length <= size - first, "{} elements from {} do not fit axis {} of {}", length,
          start, axis, x.shape());
  return slice(x, axis, first, first + length);
}

Tensor movedim(const Input& x, const Shape& from, const Shape& to) {
  const OpScope scope("movedim", x.where);
  require(from.size() == to.size(), "the axes {} cannot go to the places {}", from, to);
  if (x.dim() == 0) return movedim(x.flatten(), from, to).reshape({});
  Shape order = Shape::filled(x.dim(), -1);
  for (int64_t i = 0; i < from.size(); ++i) order[wrap_axis(to[i], x.shape())] = wrap_axis(from[i], x.shape());
  require(std::ranges::count(order, -1) == x.dim() - to.size(), "the places {} name one twice for the shape {}", to,
          x.shape());
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    if (std::ranges::count(order, axis) == 0 && std::ranges::count(order, -1) > 0) *std::ranges::find(order, -1) = axis;
  }
  return permute(x, order);
}

Tensor unflatten(const Input& x, Axis axis, const Shape& sizes) {
  const OpScope scope("unflatten", x.where);
  int64_t place = wrap_axis(axis, x.shape());
  const Shape parts = with_inferred_size({x.size(place)}, sizes);
  Shape shape = x.shape().without(place);
  for (const int64_t size : parts) shape = shape.inserted(place++, size);
  return dispatch(Reshape{shape}, x);
}

Tensor unfold(const Input& x, Axis axis, Integer size, Integer step) {
  const OpScope scope("unfold", x.where);
  axis = wrap_axis(axis, x.shape());
  require(size >= 0 && size <= x.size(axis) && step > 0, "windows of {} elements, {} apart, do not fit axis {} of {}",
          size, step, axis, x.shape());
  return dispatch(Unfold{axis, size, std::min<int64_t>(step, x.size(axis) + 1)}, x);
}

Tensor contiguous(const Input& x) {
  const OpScope scope("contiguous", x.where);
  return x.is_contiguous() ? Tensor(x) : as_pytorch_would(dispatch(Copy{"contiguous", x.dtype(), true}, x), x, scope);
}

Tensor clone(const Input& x) {
  const OpScope scope("clone", x.where);
  return dispatch(Copy{"clone", x.dtype()}, x);
}

Tensor to(const Input& x, DType type) {
  const OpScope scope("to", x.where);
  return x.dtype() == type ? Tensor(x) : dispatch(Copy{"to", type}, x);
}

Tensor Tensor::detach() const {
  static std::atomic<std::uint64_t> detaches = 0;
  Tensor result = impl().wrapper || is_transforming() ? dispatch(Detach{}, *this) : alias(*this);
  result.impl_->detached_at = impl_->requires_grad || impl_->wrapper ? ++detaches : impl_->detached_at;
  return result;
}

}  // namespace backtape
