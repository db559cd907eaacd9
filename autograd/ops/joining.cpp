#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

#include <algorithm>
#include <cstring>

namespace backtape {
namespace {

using namespace detail;

struct Cat {
  static constexpr kinds::Rearrangement kind{"cat"};
  int64_t axis;
  DType type;
  pool::Vector<int64_t> starts;  // and the end

  Tensor run(Inputs parts) const {
    // A part that repeats along the axis does not show where that lies in memory.
    const auto model =
        std::ranges::find_if(parts, [&](const Tensor* x) { return x->size(axis) > 1 && x->strides()[axis] > 0; });
    const Tensor& first = **(model != parts.end() && parts[0]->strides()[axis] == 0 ? model : parts.begin());
    const Shape shape = first.shape().with(axis, starts.back());
    Tensor result = allocate(shape, strides_in_order(shape, memory_order(first.shape(), first.strides())), type);
    for (size_t i = 0; i < parts.size(); ++i) {
      if (parts[i]->numel() == 0) continue;
      copy_into(alias(result, parts[i]->shape(), result.strides(), starts[i] * result.strides()[axis]), *parts[i]);
    }
    return result;
  }
  void transpose(ReverseStep& step) const {
    for (size_t i = 0; i < step.input_count(); ++i) {
      if (step.needs(i)) step.give(i, slice(step.grad(), axis, starts[i], starts[i + 1]));
    }
  }
  Cat batched(int64_t /*size*/) const { return {axis + 1, type, starts}; }
  auto attributes() const { return std::tie(axis, type, starts); }
};

struct Split {
  static constexpr kinds::Rearrangement kind{"split"};
  int64_t axis;
  pool::Vector<int64_t> sizes;

  Values run(const Tensor& x) const {
    Values parts;
    parts.reserve(sizes.size());
    int64_t start = 0;
    for (const int64_t size : sizes) {
      require(size >= 0 && size <= x.shape()[axis] - start, "a part of size {} at {} does not fit axis {} of {}", size,
              start, axis, x.shape());
      parts.push_back(view(x, x.shape().with(axis, size), x.strides(), size > 0 ? start * x.strides()[axis] : 0));
      start += size;
    }
    require(start == x.shape()[axis], "the sizes add up to {}, which is not axis {} of {}", start, axis, x.shape());
    return parts;
  }
  void transpose(ReverseStep& step) const {
    Values grads(sizes.size());
    for (size_t i = 0; i < grads.size(); ++i) grads[i] = step.grad(i);
    step.give(0, cat(grads, axis));
  }
  Split batched(int64_t /*size*/) const { return {axis + 1, sizes}; }
  auto attributes() const { return std::tie(axis, sizes); }
};

/// The value is an input, so that the op is linear, and pads a tangent with 0.
struct Pad {
  static constexpr kinds::Rearrangement kind{"pad"};
  Shape before, after;

  Tensor run(const Tensor& x, const Tensor& value) const {
    Shape shape = x.shape();
    Tensor inside = x;
    for (int64_t axis = 0; axis < x.dim(); ++axis) {
      const int64_t begin = std::max<int64_t>(-before[axis], 0);
      const int64_t end = shape[axis] + std::min<int64_t>(after[axis], 0);
      require(begin <= end, "cropping by {} and {} leaves less than nothing of axis {} of {}", -before[axis],
              -after[axis], axis, x.shape());
      if (end - begin < shape[axis]) inside = slice(inside, axis, begin, end);
      shape[axis] += before[axis] + after[axis];
    }
    const Tensor elements =
        with_type(x.dtype(), [&]<class T>() { return full({shape.numel()}, *data<T>(value), x.dtype()); });
    const Shape strides = strides_in_order(shape, memory_order(x.shape(), x.strides()));
    int64_t offset = 0;
    for (int64_t axis = 0; axis < x.dim(); ++axis) offset += std::max<int64_t>(before[axis], 0) * strides[axis];
    if (inside.numel() > 0) copy_into(alias(elements, inside.shape(), strides, offset), inside);
    return alias(elements, shape, strides);
  }
  void transpose(ReverseStep& step) const {
    Pad undo = *this;
    for (int64_t axis = 0; axis < before.size(); ++axis) undo.before[axis] *= -1, undo.after[axis] *= -1;
    step.give(0, dispatch(undo, step.grad(), zeros({}, step.grad().dtype())));
  }
  Tensor batch(const BatchStep& step) const {
    return dispatch(Pad{before.inserted(0, 0), after.inserted(0, 0)}, step.mapped(0), step.inputs[1]);
  }
  auto attributes() const { return std::tie(before, after); }
};

struct Flip {
  static constexpr kinds::Rearrangement kind{"flip"};
  Shape axes;

  Tensor run(const Tensor& x) const {
    // The copy reads x backwards, from its far end.
    const Tensor source = is_dense(x) ? x : copy_of(x);
    kernels::Array reversed{data(source), source.strides(), x.dtype()};
    for (const int64_t axis : axes) {
      if (x.numel() > 0) reversed.data += (x.shape()[axis] - 1) * reversed.strides[axis] * element_size(x.dtype());
      reversed.strides[axis] *= -1;
    }
    Tensor result = allocate_as(source, x.dtype());
    kernels::map({}, x.shape(), std::array{kernels::Array{data(result), result.strides(), x.dtype()}, reversed});
    return result;
  }
  void transpose(ReverseStep& step) const { step.give(0, dispatch(*this, step.grad())); }
  Flip batched(int64_t /*size*/) const { return {after_batch(axes)}; }
  auto attributes() const { return std::tie(axes); }
};

/// x with zeros above a diagonal, or below it.
struct Triangle {
  kinds::Rearrangement kind;
  int64_t diagonal;
  bool lower;

  Tensor run(const Tensor& x) const {
    const int64_t rows = x.size(-2);
    const int64_t columns = x.size(-1);
    const int64_t size = element_size(x.dtype());
    const int64_t shift = std::clamp(diagonal, -rows, columns) + (lower ? 1 : 0);
    Tensor result = row_major_copy(x);
    parallel_for(columns == 0 ? 0 : x.numel() / columns, x.numel() / 8, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t edge = std::clamp<int64_t>(row % rows + shift, 0, columns);
        std::memset(data(result) + (row * columns + (lower ? edge : 0)) * size, 0,
                    (lower ? columns - edge : edge) * size);
      }
    });
    return result;
  }
  void transpose(ReverseStep& step) const { step.give(0, dispatch(*this, step.grad())); }
  static Values batch(const BatchStep& step) { return batch_unchanged(step); }
  auto attributes() const { return std::tie(diagonal); }
};

Tensor triangle(const char* name, const Input& x, int64_t diagonal, bool lower) {
  const OpScope scope(name, x.where);
  require(x.dim() >= 2, "needs a matrix or a batch of them, and got {}", x.shape());
  return dispatch(Triangle{name, diagonal, lower}, x);
}

}  // namespace

Tensor cat(ArrayRef<Tensor> tensors, Axis axis, Location where) {
  const OpScope scope("cat", where);
  require(!tensors.empty(), "needs at least one tensor");
  const Shape& first = tensors[0].shape();
  Cat op{wrap_axis(axis, first), kBool, {0}};
  for (const Tensor& part : tensors) {
    require(part.dim() == first.size() && part.shape().with(axis, 0) == first.with(axis, 0),
            "tensor {} has the shape {}, which does not join {} along axis {}", op.starts.size() - 1, part.shape(),
            first, op.axis);
    op.type = std::max(op.type, part.dtype());
    op.starts.push_back(op.starts.back() + part.shape()[axis]);
  }
  return dispatch(op, Inputs(addresses_of(tensors)));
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

std::vector<Tensor> split(const Input& x, const std::vector<int64_t>& sizes, Axis axis) {
  const OpScope scope("split", x.where);
  const Values parts = dispatch(Split{wrap_axis(axis, x.shape()), {sizes.begin(), sizes.end()}}, x);
  return {parts.begin(), parts.end()};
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
  return split(x, std::max<int64_t>(ceil_div(x.size(axis), count), 1), axis);
}

void chunk_into(std::span<Tensor> parts, const Input& x, Axis axis) {
  const OpScope scope("chunk_into", x.where);
  const pool::Vector<int64_t> sizes(parts.size(), x.size(axis) / std::max<int64_t>(std::ssize(parts), 1));
  std::ranges::move(dispatch(Split{wrap_axis(axis, x.shape()), sizes}, x), parts.begin());
}

std::vector<Tensor> unbind(const Input& x, Axis axis) {
  const OpScope scope("unbind", x.where);
  std::vector<Tensor> parts(x.size(axis));
  chunk_into(parts, x, axis);
  for (Tensor& part : parts) part = part.squeeze(axis);
  return parts;
}

Tensor pad(const Input& x, ArrayRef<int64_t> amounts, Scalar value) {
  const OpScope scope("pad", x.where);
  const int64_t pairs = std::ssize(amounts) / 2;
  require(amounts.size() % 2 == 0 && pairs <= x.dim(), "needs two amounts for each of the last axes of {}, and got {}",
          x.shape(), amounts.size());
  Pad op{Shape::filled(x.dim(), 0), Shape::filled(x.dim(), 0)};
  for (int64_t pair = 0; pair < pairs; ++pair) {
    op.before[-1 - pair] = amounts[2 * pair];
    op.after[-1 - pair] = amounts[2 * pair + 1];
  }
  return dispatch(op, x, full({}, value, x.dtype()));
}

Tensor flip(const Input& x, const Shape& axes) {
  const OpScope scope("flip", x.where);
  Flip op;
  for (const int64_t given : axes) {
    const int64_t axis = wrap_axis(given, x.shape());
    require(std::ranges::count(op.axes, axis) == 0, "the axes {} name one twice for the shape {}", axes, x.shape());
    op.axes.push_back(axis);
  }
  return dispatch(op, x);
}

Tensor tril(const Input& x, int64_t diagonal) { return triangle("tril", x, diagonal, true); }
Tensor triu(const Input& x, int64_t diagonal) { return triangle("triu", x, diagonal, false); }

}  // namespace backtape
