#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/reducer.h>

#include <algorithm>

namespace backtape::detail {
namespace {

using kernels::Binary;
using kernels::Reduction;

constexpr int64_t kPieceElements = int64_t{1} << 15;

/// A range of an axis of x, which has `rank` axes once it is broadcast.
Tensor narrowed(const Tensor& x, int64_t rank, int64_t axis, int64_t begin, int64_t end) {
  if (!x.defined() || axis < rank - x.dim() || x.size(axis - rank) == 1) return x;
  return alias(x, x.shape().with(axis - rank, end - begin), x.strides(), begin * x.strides()[axis - rank]);
}

/// Cuts the slowest axis into bands until the pieces are small, so the order of a sum depends on the layout alone.
void reduce_into(const Tensor& out, Reduction reduction, const Piece& whole,
                 const std::function<Tensor(const Piece&)>& terms) {
  const Tensor& x = whole[0];
  if (x.numel() <= kPieceElements) return copy_into(out, reduce_whole(reduction, out.shape(), terms(whole)));
  const Shape order = memory_order(x.shape(), x.strides());
  const int64_t axis = *std::ranges::find_if(order, [&](int64_t one) { return x.size(one) > 1; });
  const int64_t size = x.size(axis);
  // Along a reduced axis each band has results of its own, which must stay few beside the elements.
  const bool is_reduced = out.size(axis) == 1;
  const int64_t most = is_reduced ? std::max<int64_t>(x.numel() / out.numel() / 256, 2) : size;
  const int64_t bands = std::min({size, most, ceil_div(x.numel(), kPieceElements)});
  const Shape shape = out.shape().with(axis, bands);
  const Tensor results = is_reduced ? allocate(shape, strides_in_order(shape, order), out.dtype()) : out;
  parallel_for(bands, x.numel(), [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      const auto part = [&](const Tensor& one) {
        return narrowed(one, x.dim(), axis, size * band / bands, size * (band + 1) / bands);
      };
      reduce_into(is_reduced ? narrowed(results, x.dim(), axis, band, band + 1) : part(out), reduction,
                  {part(x), part(whole[1]), part(whole[2])}, terms);
    }
  });
  if (is_reduced) copy_into(out, reduce_whole(kernels::of_parts(reduction), out.shape(), results));
}

}  // namespace

Tensor reduce_whole(Reduction reduction, const Shape& kept, const Tensor& x) {
  if (x.numel() == 0)
    return full(kept, reduction == Reduction::Min || reduction == Reduction::Product ? 1 : 0, x.dtype());
  if (x.shape() == kept) {
    return reduction == Reduction::SumOfSquares ? map(x.dtype(), {kernels::of(x.dtype()).binary[Binary::Mul]}, x, x)
                                                : copy_of(x);
  }
  // Each run of axes that are adjacent in memory takes one pass, from the outermost.
  Tensor values = is_dense(x) ? x : copy_of(x);
  const Shape order = memory_order(x.shape(), values.strides());
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = x.numel();
  for (const int64_t axis : order) {
    const bool reduced = kept[axis] == 1;
    inner /= x.shape()[axis];
    (reduced ? length : outer) *= x.shape()[axis];
    const auto* next =
        std::find_if(std::ranges::find(order, axis) + 1, order.end(), [&](int64_t a) { return x.shape()[a] > 1; });
    if (length == 1 || (next != order.end() && kept[*next] == 1)) continue;
    Tensor smaller = allocate({outer * inner}, x.dtype());
    kernels::reduce(reduction, x.dtype(), outer, length, inner, data(values), data(smaller));
    reduction = kernels::of_parts(reduction);
    values = std::move(smaller);
    length = 1;
  }
  return alias(values, kept, strides_in_order(kept, order));
}

Tensor reduce_terms(Reduction reduction, const Shape& kept, const Piece& whole,
                    const std::function<Tensor(const Piece&)>& terms) {
  const Tensor& x = whole[0];
  if (x.numel() <= kPieceElements) return reduce_whole(reduction, kept, terms(whole));
  const auto sample = [&](const Tensor& one) {
    return one.defined() ? alias(one, Shape::filled(one.dim(), 1), one.strides()) : one;
  };
  const DType type = terms({sample(x), sample(whole[1]), sample(whole[2])}).dtype();
  Tensor result = allocate(kept, strides_in_order(kept, memory_order(x.shape(), x.strides())), type);
  reduce_into(result, reduction, whole, terms);
  return result;
}

ReducedAxes ReducedAxes::of(const Shape& shape, const Axes& axes, bool keepdim) {
  ReducedAxes resolved{axes.empty() ? ~0U : 0, keepdim};
  for (const int64_t axis : axes) {
    const int64_t index = wrap_axis(axis, shape, shape.empty() ? 1 : 0);
    require(!resolved.has(index), "the axes {} name one twice for the shape {}", axes, shape);
    resolved.bits |= 1U << index;
  }
  resolved.bits &= (1U << shape.size()) - 1;
  return resolved;
}

Shape ReducedAxes::kept(Shape shape) const {
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    if (has(axis)) shape[axis] = 1;
  }
  return shape;
}

int64_t ReducedAxes::count(const Shape& shape) const {
  int64_t count = 1;
  for (int64_t axis = 0; axis < shape.size(); ++axis) count *= has(axis) ? shape[axis] : 1;
  return count;
}

Reducer::Reducer(const Tensor& x, ReducedAxes axes)
    : values(x.is_contiguous() ? x : compact(x)),
      count(axes.count(x.shape())),
      distinct_count(axes.count(values.shape())),
      axes_(axes),
      kept_(axes.kept(x.shape())),
      distinct_kept_(axes.kept(values.shape())) {}

Tensor Reducer::operator()(Reduction reduction) const {
  if (is_dense(values)) return reduce_whole(reduction, distinct_kept_, values);
  return (*this)(reduction, [](const Piece& piece) { return piece[0]; });
}

Tensor Reducer::result(Tensor step) const {
  if (step.shape() != kept_) step = row_major_copy(step.expand(kept_));
  if (!is_sole_owner(step)) step = alias(step);
  if (axes_.keepdim) return step;
  // Dropping axes of size 1 changes nothing else about a tensor.
  TensorImpl& impl = step.impl();
  const Shape strides = std::exchange(impl.strides, {});
  impl.shape = {};
  for (int64_t axis = 0; axis < kept_.size(); ++axis) {
    if (axes_.has(axis)) continue;
    impl.shape.push_back(kept_[axis]);
    impl.strides.push_back(strides[axis]);
  }
  return step;
}

}  // namespace backtape::detail
