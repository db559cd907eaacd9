#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape {

/// The axes to reduce: one, several in braces, or `{}` for all. Negative axes count from the end.
using Axes = Shape;

/// With `keepdim`, the reduced axes stay, with size 1. Integers and bools sum to int64.
Tensor sum(const Input& x, const Axes& axes = {}, Flag keepdim = false);
Tensor mean(const Input& x, const Axes& axes = {}, Flag keepdim = false);

/// NaN wins, and ties split the gradient evenly.
Tensor amax(const Input& x, const Axes& axes = {}, Flag keepdim = false);
Tensor amin(const Input& x, const Axes& axes = {}, Flag keepdim = false);

/// Whether every element, or some element, is not 0.
Tensor all(const Input& x, const Axes& axes = {}, Flag keepdim = false);
Tensor any(const Input& x, const Axes& axes = {}, Flag keepdim = false);

/// log(sum(exp(x))), without overflow.
Tensor logsumexp(const Input& x, const Axes& axes = {}, Flag keepdim = false);

/// For `var` and `std`.
struct VarianceOptions {
  Integer correction = 1;  ///< The sum of squares is divided by the count less this.
  bool keepdim = false;
};
/// The variance and the standard deviation.
Tensor var(const Input& x, const Axes& axes = {}, VarianceOptions options = {});
Tensor std(const Input& x, const Axes& axes = {}, VarianceOptions options = {});

/// The vector p-norm, for any p above 0, INFINITY included. Its gradient at zero is 0.
Tensor norm(const Input& x, double p = 2, const Axes& axes = {}, Flag keepdim = false);

/// Running sums along an axis.
Tensor cumsum(const Input& x, Axis axis);

/// Undoes broadcasting: sums x down to a shape that broadcasts to its own.
Tensor sum_to(const Input& x, const Shape& shape);

}  // namespace backtape
