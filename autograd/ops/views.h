#pragma once

// Ops that change a tensor's shape or type but not its values. All but the last three share its elements.

#include <backtape/autograd/tensor.h>

#include <optional>

namespace backtape {

/// One size may be −1. It copies only if no strides can describe the new shape. Where PyTorch would not have copied,
/// as for a layer's weight, the copy refuses changes while x lives. So do those of `flatten` and `contiguous`.
Tensor reshape(const Input& x, const Shape& sizes);
/// Merges the axes from `first` to `last`.
Tensor flatten(const Input& x, Axis first = 0, Axis last = -1);

/// The axes in the given order.
Tensor permute(const Input& x, const Shape& axes);
/// Swaps two axes.
Tensor transpose(const Input& x, Axis a, Axis b);

/// Removes every axis of size 1, or the given axis if it has size 1.
Tensor squeeze(const Input& x, std::optional<Axis> axis = {});
/// Adds an axis of size 1.
Tensor unsqueeze(const Input& x, Axis axis);

/// Repeats axes of size 1, and adds axes in front; −1 keeps a size.
Tensor expand(const Input& x, const Shape& sizes);
/// Undoes that: each repeated axis has size 1 again. If the repeats may have derivatives of their own, x itself.
Tensor unexpanded(const Input& x);

/// Python's `start:stop:step` along an axis, for a positive step.
Tensor slice(const Input& x, Axis axis, std::optional<int64_t> start, std::optional<int64_t> stop = {},
             int64_t step = 1);
/// One index along an axis, which goes.
Tensor select(const Input& x, Axis axis, Integer index);

/// `length` indices along an axis, from `start`.
Tensor narrow(const Input& x, Axis axis, Integer start, Integer length);
/// Puts some axes in other places; the rest keep their order.
Tensor movedim(const Input& x, const Shape& from, const Shape& to);
/// Splits an axis into several, of which one size may be −1.
Tensor unflatten(const Input& x, Axis axis, const Shape& sizes);
/// The windows of `size` elements along an axis, `step` apart, with their elements on a new last axis.
Tensor unfold(const Input& x, Axis axis, Integer size, Integer step);

/// x itself if it is row-major, or else such a copy.
Tensor contiguous(const Input& x);
/// A copy with elements of its own, through which gradients flow.
Tensor clone(const Input& x);
/// x itself if it has that type, or else a converted copy.
Tensor to(const Input& x, DType type);

}  // namespace backtape
