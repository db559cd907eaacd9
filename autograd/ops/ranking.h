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
Tensor argmax(const Input& x, std::optional<int64_t> axis = {}, bool keepdim = false);
Tensor argmin(const Input& x, std::optional<int64_t> axis = {}, bool keepdim = false);

/// The gradient goes to the indexed element alone. `amax` and `amin` reduce several axes.
ValuesAndIndices max(const Input& x, int64_t axis, bool keepdim = false);
ValuesAndIndices min(const Input& x, int64_t axis, bool keepdim = false);

/// The k largest or smallest along an axis, in order.
ValuesAndIndices topk(const Input& x, int64_t k, int64_t axis = -1, bool largest = true);
ValuesAndIndices sort(const Input& x, int64_t axis = -1, bool descending = false);

}  // namespace backtape
