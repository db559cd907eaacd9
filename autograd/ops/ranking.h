#pragma once

// Ops that find where the largest or smallest elements are. NaN ranks above everything, and of equal
// elements the first is taken.

#include <backtape/autograd/tensor.h>

#include <optional>

namespace backtape {

/// Chosen elements, and their int64 places along the axis.
struct ValuesAndIndices {
  Tensor values;
  Tensor indices;
};

/// Without an axis, the index into the flattened tensor.
Tensor argmax(const Input& x, std::optional<Axis> axis = {}, Flag keepdim = false);
Tensor argmin(const Input& x, std::optional<Axis> axis = {}, Flag keepdim = false);

/// The gradient goes to the indexed element alone. `amax` and `amin` reduce several axes.
ValuesAndIndices max(const Input& x, Axis axis, Flag keepdim = false);
ValuesAndIndices min(const Input& x, Axis axis, Flag keepdim = false);
/// `amax` and `amin` of all elements.
Tensor max(const Input& x);
Tensor min(const Input& x);

/// The k largest or smallest along an axis, in order.
ValuesAndIndices topk(const Input& x, int64_t k, Axis axis = -1, Flag largest = true);
ValuesAndIndices sort(const Input& x, Axis axis = -1, Flag descending = false);

Tensor argsort(const Input& x, Axis axis = -1, Flag descending = false);

/// The lower of the middle elements, along an axis or of all. NaN wins.
ValuesAndIndices median(const Input& x, Axis axis, Flag keepdim = false);
Tensor median(const Input& x);

/// Whether a value goes after those that equal it.
struct SearchOptions {
  bool right = false;
};
/// Where each value would go in a sorted vector, or in its own row of a tensor whose rows are sorted.
Tensor searchsorted(const Input& sorted, const Operand& values, SearchOptions options = {});

}  // namespace backtape
