#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/region.h>
#include <backtape/autograd/shard.h>

#include <algorithm>
#include <cstring>

namespace backtape {
namespace {

using detail::AroundAxis;
using detail::data;

Tensor select_slices(const Tensor& x, int64_t axis, const Tensor& indices) {
  const Tensor source = detail::row_major(x);
  const AroundAxis around(x.shape(), axis);
  const int64_t count = indices.numel();
  const int64_t* const index = data<int64_t>(indices);
  Tensor result = detail::allocate(x.shape().with(axis, count), x.dtype());
  with_type(x.dtype(), [&]<class T>() {
    const int64_t slices = result.numel() == 0 ? 0 : around.outer * count;
    kernels::parallel_for(slices, slices * 4 + result.nbytes() / 16, [&](int64_t begin, int64_t end) {
      const T* plane = data<T>(source) + begin / count * around.length * around.inner;
      T* to = data<T>(result) + begin * around.inner;
      for (int64_t left = end - begin, i = begin % count; left > 0; --left, to += around.inner) {
        if (around.inner == 1) {
          *to = plane[index[i]];
        } else {
          std::memcpy(to, plane + index[i] * around.inner, around.inner * sizeof(T));
        }
        if (++i == count) i = 0, plane += around.length * around.inner;
      }
    });
  });
  return result;
}

/// Whether to read so few elements where they lie, rather than put all of x in order.
bool are_few(int64_t count, const Tensor& x) { return 4 * count < x.numel(); }

/// The elements of x, in any layout, at `indices` along an axis. Those broadcast to the result's shape.
Tensor elements_at(const Tensor& x, int64_t axis, const Tensor& indices, const Shape& shape) {
  Tensor offsets = indices * x.strides()[axis];
  for (int64_t other = 0; other < x.dim(); ++other) {
    if (other == axis) continue;
    offsets = offsets +
              (arange(shape[other]) * x.strides()[other]).reshape(Shape::filled(x.dim(), 1).with(other, shape[other]));
  }
  const Tensor memory = detail::alias(x, {detail::extent(x.shape(), x.strides())}, {1});
  return detail::alias(select_slices(memory, 0, detail::row_major(offsets)), shape, detail::contiguous_strides(shape));
}

/// Each thread owns some of the target's slices and walks all the indices, so sums keep their order.
void add_slices(const Tensor& target, int64_t axis, const Tensor& indices, const Tensor& source) {
  const Tensor terms = detail::row_major(source);
  const AroundAxis around(target.shape(), axis);
  const int64_t count = indices.numel();
  const int64_t* const index = data<int64_t>(indices);
  const kernels::MapKernel add = kernels::of(target.dtype()).binary[kernels::Binary::Add];
  with_type(target.dtype(), [&]<class T>() {
    T* const sums = data<T>(target);
    const T* const slices = data<T>(terms);
    kernels::parallel_for(around.outer * around.length, source.numel() / 2, [=](int64_t begin, int64_t end) {
      // An index serves a few planes at once, so that most addresses wait for no load.
      constexpr int64_t kBand = 8;
      const int64_t planes = detail::ceil_div(end, around.length);
      for (int64_t band = begin / around.length; band < planes; band += kBand) {
        for (int64_t i = 0; i < count; ++i) {
          for (int64_t plane = band, place = index[i]; plane < std::min(band + kBand, planes); ++plane) {
            const int64_t slot = plane * around.length + place;
            if (slot < begin || slot >= end) continue;
            if (around.inner == 1) {
              sums[slot] = static_cast<T>(sums[slot] + slices[plane * count + i]);
            } else {
              T* const to = sums + slot * around.inner;
              add(around.inner, to, std::array<const void*, 2>{to, slices + (plane * count + i) * around.inner}.data(),
                  0);
            }
          }
        }
      }
    });
  });
}

/// Calls `visit(place in the indexed array, place in the index)` for each index; both lie in one order.
void for_each_index(const Tensor& indices, AroundAxis around, int64_t length, const auto& visit) {
  const int64_t* const index = data<int64_t>(indices);
  kernels::parallel_for(around.outer * around.inner, 3 * indices.numel(), [=](int64_t begin, int64_t end) {
    if (around.inner == 1) {  // the common last axis
      for (int64_t plane = begin; plane < end; ++plane) {
        for (int64_t at = plane * around.length; at < (plane + 1) * around.length; ++at)
          visit(plane * length + index[at], at);
      }
      return;
    }
    for (int64_t plane = begin / around.inner; plane * around.inner < end; ++plane) {
      const int64_t first = std::max<int64_t>(begin - plane * around.inner, 0);
      const int64_t last = std::min(end - plane * around.inner, around.inner);
      for (int64_t row = plane * around.length; row < (plane + 1) * around.length; ++row) {
        for (int64_t j = first; j < last; ++j) {
          const int64_t at = row * around.inner + j;
          visit((plane * length + index[at]) * around.inner + j, at);
        }
      }
    }
  });
}

Tensor gathered(const Tensor& x, int64_t axis, const Tensor& indices) {
  if (!detail::is_dense(x) && are_few(indices.numel(), x)) return elements_at(x, axis, indices, indices.shape());
  // Either x or the indices must be copied into the other's memory order, and the smaller one is.
  const Shape order = are_few(indices.numel(), x) ? detail::memory_order(x.shape(), x.strides())
                                                  : detail::order_with_last(x.dim(), x.dim() - 1);
  const Tensor source = detail::in_order(x, order);
  const Tensor places = detail::in_order(indices, order);
  Tensor result = detail::allocate(indices.shape(), detail::strides_in_order(indices.shape(), order), x.dtype());
  Shape in_memory;
  for (const int64_t next : order) in_memory.push_back(indices.shape()[next]);
  const AroundAxis around(in_memory, std::ranges::find(order, axis) - order.begin());
  with_type(x.dtype(), [&]<class T>() {
    for_each_index(places, around, x.shape()[axis],
                   [from = data<T>(source), to = data<T>(result)](int64_t place, int64_t at) { to[at] = from[place]; });
  });
  return result;
}

/// The corner of x that an index covers along all axes but one.
Tensor corner(const Tensor& x, const Tensor& index, int64_t except) {
  require(index.dim() == x.dim(), "an index of shape {} does not fit {}", index.shape(), x.shape());
  Tensor part = x;
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    if (axis == except || index.shape()[axis] == x.shape()[axis]) continue;
    require(index.shape()[axis] < x.shape()[axis], "an index of shape {} does not fit {}", index.shape(), x.shape());
    part = slice(part, axis, 0, index.shape()[axis]);
  }
  return part;
}

/// Zeros that take no memory until they are copied.
Tensor lazy_zeros(const Shape& shape, DType type) { return zeros({}, type).expand(shape); }

/// The backward rule of `index_select`. A few slices of a long axis are given one by one, as those of x[i] are.
void give_slices(BackwardStep& step, const Shape& shape, int64_t axis, const Tensor& index) {
  const Tensor& grad = step.grad();
  if (index.numel() == 0 || index.numel() * (grad.numel() / index.numel() + 1024) > shape.numel() / 4) {
    return step.give(0, index_add(lazy_zeros(shape, grad.dtype()), axis, index, grad));
  }
  const Shape strides = detail::contiguous_strides(shape);
  for (int64_t i = 0; i < index.numel(); ++i) {
    const detail::Region slice{
        shape, {}, shape.without(axis), strides.without(axis), data<int64_t>(index)[i] * strides[axis]};
    detail::give_part(step, 0, {slice, select(grad, axis, i)});
  }
}

void require_same_type(const Tensor& x, const Tensor& source) {
  require(x.dtype() == source.dtype(), "cannot add {} {} into {} {}", source.dtype(), source.shape(), x.dtype(),
          x.shape());
}

}  // namespace

Tensor detail::checked_indices(const Tensor& index, int64_t size, const char* noun) {
  require(index.dtype() == kInt64 || index.dtype() == kUInt8, "each {} must be an integer, and the {} tensor is {}",
          noun, index.shape(), index.dtype());
  Tensor indices = row_major(index.to(kInt64));
  // The top bit of either number marks a fault. A loop without branches is vectorized.
  std::uint64_t faults = 0;
  const std::span<const int64_t> values = indices.span<int64_t>();
  for (const std::uint64_t value : values) faults |= value | (size - 1 - value);
  if (faults >> 63 != 0) {
    fail("{} {} is out of range: it must be at least 0 and below {}", noun,
         *std::ranges::find_if(values, [size](int64_t value) { return value < 0 || value >= size; }), size);
  }
  return indices;
}

Tensor index_select(const Input& x, Axis axis, const Tensor& index) {
  const OpScope scope("index_select", x.where);
  axis = detail::wrap_axis(axis, x.shape());
  require(index.dim() <= 1, "the index into {} must have one axis, and has the shape {}", x.shape(), index.shape());
  const Tensor indices = detail::checked_indices(index, x.shape()[axis]);
  const Shape shape = x.shape().with(axis, indices.numel());
  Tensor result =
      x.is_contiguous() || !are_few(shape.numel(), x)
          ? select_slices(x, axis, indices)
          : elements_at(x, axis, indices.reshape(Shape::filled(x.dim(), 1).with(axis, indices.numel())), shape);
  return detail::record_builtin(
      "index_select", detail::computed_from(index, std::move(result)), {&x},
      [axis, whole = x.shape(), index = save(indices)](BackwardStep& step) { give_slices(step, whole, axis, *index); });
}

Tensor index_add(const Input& x, Axis axis, const Tensor& index, const Tensor& source) {
  const OpScope scope("index_add", x.where);
  axis = detail::wrap_axis(axis, x.shape());
  require(index.dim() <= 1 && source.shape() == x.shape().with(axis, index.numel()),
          "a source of shape {} and an index of {} do not fit axis {} of {}", source.shape(), index.shape(), axis,
          x.shape());
  require_same_type(x, source);
  const Tensor indices = detail::checked_indices(index, x.shape()[axis]);
  Tensor result = detail::row_major_copy(x);
  add_slices(result, axis, indices, source);
  return detail::record_builtin(
      "index_add", std::move(result), wrt(x, detail::unchanged),
      wrt(source, [axis, index = save(indices)](const Tensor& grad) { return index_select(grad, axis, *index); }));
}

Tensor gather(const Input& x, Axis axis, const Tensor& index) {
  const OpScope scope("gather", x.where);
  axis = detail::wrap_axis(axis, x.shape());
  const Tensor part = corner(x, index, axis);
  const Tensor indices = detail::checked_indices(index, x.shape()[axis]);
  return detail::record_builtin("gather", detail::computed_from(index, gathered(part, axis, indices)),
                                wrt(part, [axis, shape = part.shape(), index = save(indices)](const Tensor& grad) {
                                  return scatter_add(lazy_zeros(shape, grad.dtype()), axis, *index, grad);
                                }));
}

Tensor scatter_add(const Input& x, Axis axis, const Tensor& index, const Tensor& source) {
  const OpScope scope("scatter_add", x.where);
  axis = detail::wrap_axis(axis, x.shape());
  require_same_type(x, source);
  if (const Tensor part = corner(x, index, axis); part.shape() != x.shape()) {
    Tensor whole = x.clone();
    corner(whole, index, axis).copy_(scatter_add(part, axis, index, source));
    return whole;
  }
  const Tensor used = corner(source, index, -1);
  const Tensor terms = detail::row_major(used);
  const Tensor indices = detail::checked_indices(index, x.shape()[axis]);
  Tensor result = detail::row_major_copy(x);
  with_type(x.dtype(), [&]<class T>() {
    for_each_index(indices, {indices.shape(), axis}, x.shape()[axis],
                   [from = data<T>(terms), to = data<T>(result)](int64_t place, int64_t at) {
                     to[place] = static_cast<T>(to[place] + from[at]);
                   });
  });
  return detail::record_builtin(
      "scatter_add", std::move(result), wrt(x, detail::unchanged),
      wrt(used, [axis, index = save(indices)](const Tensor& grad) { return gather(grad, axis, *index); }));
}

Tensor embedding(const Input& indices, const Tensor& weight) {
  const OpScope scope("embedding", indices.where);
  require(weight.dim() == 2, "the weight has the shape {}, not [count, width]", weight.shape());
  return index_select(weight, 0, indices.flatten()).reshape(indices.shape().inserted(indices.dim(), weight.size(1)));
}

Tensor one_hot(const Input& labels, int64_t classes) {
  const OpScope scope("one_hot", labels.where);
  if (classes < 0) classes = amax(labels).item<int64_t>() + 1;
  const Tensor indices = detail::checked_indices(labels, classes, "label");
  Tensor result = detail::computed_from(labels, zeros(labels.shape().inserted(labels.dim(), classes), kInt64));
  for (int64_t i = 0; i < indices.numel(); ++i) data<int64_t>(result)[i * classes + data<int64_t>(indices)[i]] = 1;
  return result;
}

Tensor nonzero(const Input& x) {
  const OpScope scope("nonzero", x.where);
  const Tensor mask = detail::row_major(x.to(kBool));
  const std::span<const bool> flags = mask.span<bool>();
  const int64_t count = std::ranges::count(flags, true);
  // One spare place lets the loop write before it knows whether to keep, which spares a branch.
  const Tensor places = detail::allocate({count + 1}, kInt64);
  auto* next = data<int64_t>(places);
  for (int64_t i = 0; i < mask.numel(); next += static_cast<int>(flags[i++])) *next = i;
  if (x.dim() == 1) return detail::alias(places, {count, 1}, {1, 1});
  Tensor result = detail::allocate({count, x.dim()}, kInt64);
  // The coordinates move on like an odometer, which divides only when a wheel overflows.
  const Shape& sizes = x.shape();
  Shape wheels = Shape::filled(x.dim(), 0);
  auto* out = data<int64_t>(result);
  int64_t reached = 0;
  for (const int64_t place : places.span<int64_t>().first(x.dim() > 0 ? count : 0)) {
    wheels.back() += place - std::exchange(reached, place);
    for (int64_t axis = sizes.size() - 1; axis >= 0; --axis) {
      if (wheels[axis] >= sizes[axis]) {
        wheels[axis - 1] += wheels[axis] / sizes[axis];
        wheels[axis] %= sizes[axis];
      }
      out[axis] = wheels[axis];
    }
    out += sizes.size();
  }
  return result;
}

Tensor masked_select(const Input& x, const Tensor& mask) {
  const OpScope scope("masked_select", x.where);
  require(mask.dtype() == kBool, "the mask must be bool, and is {} {}", mask.dtype(), mask.shape());
  const Shape shape = broadcast_shapes(x.shape(), mask.shape());
  return index_select(x.expand(shape).flatten(), 0, nonzero(mask.expand(shape).flatten()).flatten());
}

}  // namespace backtape
