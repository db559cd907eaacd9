#pragma once

// Ops that read or write at the places that an int64 tensor names. An index out of range is an error. Where one repeats
// and values are copied, the last wins and alone gets a gradient.

#include <backtape/autograd/tensor.h>

namespace backtape {

/// The slices of x at a 1-D `index` along an axis.
Tensor index_select(const Input& x, Axis axis, const Tensor& index);
/// x, with the slices of `source` added, or copied, at a 1-D `index` along an axis.
Tensor index_copy(const Input& x, Axis axis, const Tensor& index, const Tensor& source);
Tensor index_add(const Input& x, Axis axis, const Tensor& index, const Tensor& source);

/// For axis 1 of a matrix: result[i][j] = x[i][index[i][j]].
Tensor gather(const Input& x, Axis axis, const Tensor& index);
/// For axis 1 of a matrix: a copy of x in which [i][index[i][j]] gains source[i][j].
Tensor scatter_add(const Input& x, Axis axis, const Tensor& index, const Tensor& source);
/// The same, where it is replaced by that, or by a number.
Tensor scatter(const Input& x, Axis axis, const Tensor& index, const Operand& source);

/// How `scatter_reduce` joins the values for one place, and whether x's own is among them.
enum class ScatterReduction : std::uint8_t { Sum, Prod, Mean, Amax, Amin };
struct ScatterOptions {
  bool include_self = true;
};
Tensor scatter_reduce(const Input& x, Axis axis, const Tensor& index, const Tensor& source, ScatterReduction reduction,
                      ScatterOptions options = {});

/// How often each integer from 0 occurs in a vector, or the total of its weights.
Tensor bincount(const Input& x, const Tensor& weights = {}, int64_t minlength = 0);

/// The rows of weight[count, width] that the indices name, in the shape [indices..., width].
Tensor embedding(const Input& indices, const Tensor& weight);

/// int64 rows with a 1 at each label. By default there are as many classes as the largest label needs.
Tensor one_hot(const Input& labels, int64_t classes = -1);

/// The places of the elements that are not 0, as rows of coordinates.
Tensor nonzero(const Input& x);
/// The elements where the bool `mask` holds, as a vector.
Tensor masked_select(const Input& x, const Tensor& mask);

/// The indices as contiguous int64, once each is known to lie in [0, size). The error calls one a `noun`.
Tensor checked_indices(const Tensor& index, int64_t size, const char* noun = "index");

/// `index_select(x, 0, rows).to(type) * scale` in one pass, for a float type. It has no gradient.
Tensor scaled_rows(const Input& x, const Tensor& rows, DType type, double scale);

}  // namespace backtape
