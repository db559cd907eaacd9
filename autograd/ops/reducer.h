#pragma once

// The values of reductions, in any layout and with little memory.

#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/ops/reductions.h>

#include <array>

namespace backtape::detail {

/// Reduces x to `kept`: its shape, with 1 for the reduced axes. It copies x unless that is gapless.
Tensor reduce_whole(kernels::Reduction reduction, const Shape& kept, const Tensor& x);

/// A part of a tensor, and the same part of up to two others that broadcast to it.
using Piece = std::array<Tensor, 3>;

/// Reduces `terms(piece)` over pieces that fit the cache, so that the terms never exist all at once.
Tensor reduce_terms(kernels::Reduction reduction, const Shape& kept, const Piece& whole,
                    const std::function<Tensor(const Piece&)>& terms);

/// A reduction's axes, resolved against its input's shape.
struct ReducedAxes {
  static ReducedAxes of(const Shape& shape, const Axes& axes, bool keepdim);

  bool has(int64_t axis) const { return (bits >> axis & 1) != 0; }
  /// The input's shape, with 1 for the reduced axes.
  Shape kept(Shape shape) const;
  /// The elements that go into each result.
  int64_t count(const Shape& shape) const;
  ReducedAxes with_keepdim() const { return {bits, true}; }
  ReducedAxes batched() const { return {bits << 1, keepdim}; }
  auto attributes() const { return std::tie(bits, keepdim); }
  /// The op `sum` over them.
  Tensor sum(const Tensor& x) const;

  unsigned bits;
  bool keepdim;
};

/// x moved on, or back, by one place along an axis. `fill` takes the place that is left free.
Tensor shifted(const Tensor& x, int64_t axis, Scalar fill, int64_t places = 1);

/// One reduction of one tensor. It works on the distinct elements, and its steps keep the reduced axes.
class Reducer {
 public:
  Reducer(const Tensor& x, ReducedAxes axes);

  Tensor operator()(kernels::Reduction reduction) const;
  /// Of the `terms` of pieces of the elements, and of up to two earlier steps.
  template <class Terms>
  Tensor operator()(kernels::Reduction reduction, const Terms& terms, const Tensor& second = {},
                    const Tensor& third = {}) const {
    return reduce_terms(reduction, distinct_kept_, {values, second, third}, std::cref(terms));
  }
  /// The first element of each group.
  Tensor first() const { return alias(values, distinct_kept_, values.strides()); }
  /// A step's values as the op's result.
  Tensor result(Tensor step) const;

  Tensor values;  // the distinct elements
  int64_t count;  // elements that go into each result
  int64_t distinct_count;

 private:
  ReducedAxes axes_;
  Shape kept_;
  Shape distinct_kept_;
};

}  // namespace backtape::detail
