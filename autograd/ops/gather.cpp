#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/indices.h>
#include <backtape/autograd/region.h>

#include <algorithm>
#include <cstring>

namespace backtape {
namespace {

using namespace detail;

Tensor select_slices(const Tensor& x, int64_t axis, const Tensor& indices) {
  const Tensor source = row_major(x);
  const AroundAxis around(x.shape(), axis);
  const int64_t count = indices.numel();
  const int64_t* const index = data<int64_t>(indices);
  Tensor result = allocate(x.shape().with(axis, count), x.dtype());
  with_type(x.dtype(), [&]<class T>() {
    const int64_t slices = result.numel() == 0 ? 0 : around.outer * count;
    parallel_for(slices, slices * 4 + result.nbytes() / 16, [&](int64_t begin, int64_t end) {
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
  const Tensor memory = alias(x, {extent(x.shape(), x.strides())}, {1});
  return alias(select_slices(memory, 0, row_major(offsets)), shape, contiguous_strides(shape));
}

Tensor gathered(const Tensor& x, int64_t axis, const Tensor& indices) {
  if (!is_dense(x) && are_few(indices.numel(), x)) return elements_at(x, axis, indices, indices.shape());
  // Either x or the indices must be copied into the other's memory order, and the smaller one is.
  const Shape order =
      are_few(indices.numel(), x) ? memory_order(x.shape(), x.strides()) : order_with_last(x.dim(), x.dim() - 1);
  const Tensor source = in_order(x, order);
  const Tensor places = in_order(indices, order);
  Tensor result = allocate(indices.shape(), strides_in_order(indices.shape(), order), x.dtype());
  Shape in_memory;
  for (const int64_t next : order) in_memory.push_back(indices.shape()[next]);
  const AroundAxis around(in_memory, std::ranges::find(order, axis) - order.begin());
  with_type(x.dtype(), [&]<class T>() {
    for_each_index(places, around, x.shape()[axis],
                   [from = data<T>(source), to = data<T>(result)](int64_t place, int64_t at) { to[at] = from[place]; });
  });
  return result;
}

struct CheckIndices {
  static constexpr kinds::Effect kind{"check_indices"};
  int64_t size;
  const char* noun;

  Tensor run(const Tensor& index) const {
    Tensor indices = row_major(index);
    // The top bit of either number marks a fault. A loop without branches is vectorized.
    std::uint64_t faults = 0;
    const std::span<const int64_t> values = indices.span<int64_t>();
    for (const std::uint64_t value : values) faults |= value | (size - 1 - value);
    if (faults >> 63 != 0) {
      fail("{} {} is out of range: it must be at least 0 and below {}", noun,
           *std::ranges::find_if(values, [this](int64_t value) { return value < 0 || value >= size; }), size);
    }
    return indices;
  }
  static Values batch(const BatchStep& step) { return batch_unchanged(step); }
  auto attributes() const { return std::tie(size); }
};

struct IndexSelect {
  static constexpr kinds::Rearrangement kind{"index_select", kSecond};
  int64_t axis;

  Tensor run(const Tensor& x, const Tensor& index) const {
    const Shape shape = x.shape().with(axis, index.numel());
    if (x.is_contiguous() || !are_few(shape.numel(), x)) return select_slices(x, axis, row_major(index));
    return elements_at(x, axis, index.reshape(Shape::filled(x.dim(), 1).with(axis, index.numel())), shape);
  }
  void transpose(ReverseStep& step) const {
    const Tensor& grad = step.grad();
    const Shape& shape = step.input_shape(0);
    const Tensor index = step.input(1);
    if (is_transforming() || index.numel() == 0 ||
        index.numel() * (grad.numel() / index.numel() + 1024) > shape.numel() / 4) {
      return step.give(0, index_add(lazy_zeros(shape, grad.dtype()), axis, index, grad));
    }
    // A few slices of a long axis are given one by one, as those of x[i] are.
    const Shape strides = contiguous_strides(shape);
    for (int64_t i = 0; i < index.numel(); ++i) {
      const Region slice{
          shape, {}, shape.without(axis), strides.without(axis), data<int64_t>(index)[i] * strides[axis]};
      step.give_part(0, {slice, select(grad, axis, i)});
    }
  }
  Tensor batch(const BatchStep& step) const {
    const Tensor& x = step.inputs[0];
    if (step.is_mapped[1] == 0) return dispatch(IndexSelect{axis + 1}, x, step.inputs[1]);
    if (step.is_mapped[0] == 0) return step.unfolded(dispatch(*this, x, step.inputs[1].flatten()), axis);
    return step.unfolded(dispatch(*this, step.folded(0, axis), folded_indices(step, 1, x.size(axis + 1))), axis);
  }
  auto attributes() const { return std::tie(axis); }
};

struct Gather {
  static constexpr kinds::Rearrangement kind{"gather", kSecond};
  int64_t axis;

  Tensor run(const Tensor& x, const Tensor& index) const { return gathered(x, axis, index); }
  void transpose(ReverseStep& step) const {
    step.give(0, scatter_add(lazy_zeros(step.input_shape(0), step.grad().dtype()), axis, step.input(1), step.grad()));
  }
  Gather batched(int64_t /*size*/) const { return {axis + 1}; }
  auto attributes() const { return std::tie(axis); }
};

struct ScaledRows {
  static constexpr kinds::Constant kind{"scaled_rows"};
  DType type;
  double scale;

  Tensor run(const Tensor& table, const Tensor& rows) const {
    const Tensor x = row_major(table);
    const Tensor picks = row_major(rows);
    Tensor result = allocate(x.shape().with(0, picks.numel()), type);
    const int64_t width = x.shape().without(0).numel();
    const int64_t row_bytes = width * element_size(x.dtype());
    const kernels::MapKernel convert = kernels::of(x.dtype()).scale_to[type];
    const auto row = [&](int64_t i) { return data(x) + data<int64_t>(picks)[i] * row_bytes; };
    parallel_for(picks.numel(), picks.numel() * (100 + width / 4), [&](int64_t begin, int64_t end) {
      // Shuffled rows come from main memory, so each is asked for well before its turn.
      constexpr int64_t kRowsAhead = 4;
      for (int64_t i = begin - kRowsAhead; i < end; ++i) {
        for (int64_t at = 0; i + kRowsAhead < end && at < std::min<int64_t>(row_bytes + 63, 1024); at += 64) {
          __builtin_prefetch(row(i + kRowsAhead) + std::min(at, row_bytes));
        }
        if (i < begin) continue;
        const void* const from = row(i);
        convert(width, data(result) + i * width * element_size(type), &from, scale);
      }
    });
    return result;
  }
  auto attributes() const { return std::tie(type, scale); }
};

struct OneHot {
  static constexpr kinds::Constant kind{"one_hot"};
  int64_t classes;

  Tensor run(const Tensor& given) const {
    const Tensor labels = row_major(given);
    Tensor result = zeros(labels.shape().inserted(labels.dim(), classes), kInt64);
    auto* row = data<int64_t>(result);
    for (const int64_t width = classes; const int64_t label : labels.span<int64_t>())
      std::exchange(row, row + width)[label] = 1;
    return result;
  }
  static Values batch(const BatchStep& step) { return batch_unchanged(step); }
  auto attributes() const { return std::tie(classes); }
};

struct Nonzero {
  static constexpr kinds::Constant kind{"nonzero"};

  static Tensor run(const Tensor& x) {
    const Tensor mask = row_major(x);
    const std::span<const bool> flags = mask.span<bool>();
    const int64_t count = std::ranges::count(flags, true);
    // One spare place lets the loop write before it knows whether to keep, which spares a branch.
    const Tensor places = allocate({count + 1}, kInt64);
    auto* next = data<int64_t>(places);
    for (int64_t i = 0; i < mask.numel(); next += static_cast<int>(flags[i++])) *next = i;
    if (x.dim() == 1) return alias(places, {count, 1}, {1, 1});
    Tensor result = allocate({count, x.dim()}, kInt64);
    // Each place adds its distance to the last coordinate, and carries only where that overflows.
    const Shape& sizes = x.shape();
    Shape coordinates = Shape::filled(x.dim(), 0);
    auto* out = data<int64_t>(result);
    int64_t reached = 0;
    for (const int64_t place : places.span<int64_t>().first(x.dim() > 0 ? count : 0)) {
      coordinates.back() += place - std::exchange(reached, place);
      for (int64_t axis = sizes.size() - 1; axis >= 0; --axis) {
        if (coordinates[axis] >= sizes[axis]) {
          coordinates[axis - 1] += coordinates[axis] / sizes[axis];
          coordinates[axis] %= sizes[axis];
        }
        out[axis] = coordinates[axis];
      }
      out += sizes.size();
    }
    return result;
  }
};

}  // namespace

Tensor detail::slices_at(const Tensor& x, int64_t axis, const Tensor& index) {
  return dispatch(IndexSelect{axis}, x, index);
}
Tensor detail::elements_along(const Tensor& x, int64_t axis, const Tensor& index) {
  return dispatch(Gather{axis}, x, index);
}

Tensor detail::corner(const Tensor& x, const Tensor& index, int64_t except) {
  require(index.dim() == x.dim(), "an index of shape {} does not fit {}", index.shape(), x.shape());
  Tensor part = x;
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    if (axis == except || index.shape()[axis] == x.shape()[axis]) continue;
    require(index.shape()[axis] < x.shape()[axis], "an index of shape {} does not fit {}", index.shape(), x.shape());
    part = slice(part, axis, 0, index.shape()[axis]);
  }
  return part;
}

Tensor detail::folded_indices(const BatchStep& step, size_t input, int64_t size) {
  const Tensor indices = step.mapped(input);
  return (indices.reshape({step.size, indices.numel() / step.size}) + arange(step.size).unsqueeze(1) * size).flatten();
}

void detail::require_known_size(const Tensor& x, const char* advice) {
  require(
      !is_hidden(x),
      "the size of the result depends on the values of a {} tensor, which vmap, compile and export cannot follow; {}",
      x.shape(), advice);
}

Tensor checked_indices(const Tensor& index, int64_t size, const char* noun) {
  require(index.dtype() == kInt64 || index.dtype() == kUInt8, "each {} must be an integer, and the {} tensor is {}",
          noun, index.shape(), index.dtype());
  return dispatch(CheckIndices{size, noun}, index.to(kInt64));
}

Tensor index_select(const Input& x, Axis axis, const Tensor& index) {
  const OpScope scope("index_select", x.where);
  axis = wrap_axis(axis, x.shape());
  require(index.dim() <= 1, "the index into {} must have one axis, and has the shape {}", x.shape(), index.shape());
  return dispatch(IndexSelect{axis}, x, checked_indices(index, x.shape()[axis]));
}

Tensor gather(const Input& x, Axis axis, const Tensor& index) {
  const OpScope scope("gather", x.where);
  axis = wrap_axis(axis, x.shape());
  const Tensor part = corner(x, index, axis);
  return dispatch(Gather{axis}, part, checked_indices(index, x.shape()[axis]));
}

Tensor scaled_rows(const Input& x, const Tensor& rows, DType type, double scale) {
  const OpScope scope("scaled_rows", x.where);
  require(is_floating(type) && !is_tracked(x), "takes a tensor without a gradient, and gives a float type");
  return dispatch(ScaledRows{type, scale}, x, checked_indices(rows, x.size(0), "row"));
}

Tensor embedding(const Input& indices, const Tensor& weight) {
  const OpScope scope("embedding", indices.where);
  require(weight.dim() == 2, "the weight has the shape {}, not [count, width]", weight.shape());
  return index_select(weight, 0, indices.flatten()).reshape(indices.shape().inserted(indices.dim(), weight.size(1)));
}

Tensor one_hot(const Input& labels, int64_t classes) {
  const OpScope scope("one_hot", labels.where);
  if (classes < 0) classes = amax(labels).item<int64_t>(labels.where) + 1;
  return dispatch(OneHot{classes}, checked_indices(labels, classes, "label"));
}

Tensor nonzero(const Input& x) {
  const OpScope scope("nonzero", x.where);
  require_known_size(x, "use where");
  return dispatch(Nonzero{}, x.to(kBool));
}

Tensor masked_select(const Input& x, const Tensor& mask) {
  const OpScope scope("masked_select", x.where);
  require(mask.dtype() == kBool, "the mask must be bool, and is {} {}", mask.dtype(), mask.shape());
  const Shape shape = broadcast_shapes(x.shape(), mask.shape());
  return index_select(x.expand(shape).flatten(), 0, nonzero(mask.expand(shape).flatten()).flatten());
}

}  // namespace backtape
