#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape {

/// The axes to reduce: one, several in braces, or `{}` for all. Negative axes count from the end.
using Axes = Shape;

/// With `keepdim`, the reduced axes stay, with size 1. Integers and bools sum to int64.
Tensor sum(const Input& x, const Axes& axes = {}, Flag keepdim = false);
Tensor prod(const Input& x, const Axes& axes = {}, Flag keepdim = false);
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

/// x over its p-norm along an axis, or over `eps` if that is larger.
Tensor normalize(const Input& x, double p = 2, Axis axis = 1, double eps = 1e-12);
/// The cosine of the angle between vectors along an axis.
Tensor cosine_similarity(const Input& a, const Tensor& b, Axis axis = 1, double eps = 1e-8);

/// Running sums and products along an axis, and log(cumsum(exp(x))) without overflow.
Tensor cumsum(const Input& x, Axis axis);
Tensor cumprod(const Input& x, Axis axis);
Tensor logcumsumexp(const Input& x, Axis axis);
/// The differences of neighbours, n times over.
Tensor diff(const Input& x, Integer n = 1, Axis axis = -1);

/// Undoes broadcasting: sums x down to a shape that broadcasts to its own.
Tensor sum_to(const Input& x, const Shape& shape);

}  // namespace backtape
