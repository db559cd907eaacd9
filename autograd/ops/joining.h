#pragma once

// Ops that put tensors together, take them apart, or rearrange their elements.

#include <backtape/autograd/tensor.h>

namespace backtape {

/// Joins tensors along an axis that they have, or along a new one.
Tensor cat(ArrayRef<Tensor> tensors, Axis axis = 0, Location where = Location::current());
Tensor stack(ArrayRef<Tensor> tensors, Axis axis = 0, Location where = Location::current());

/// Views of consecutive parts of the given sizes, or of one size; then the last may be shorter.
std::vector<Tensor> split(const Input& x, const std::vector<int64_t>& sizes, Axis axis = 0);
std::vector<Tensor> split(const Input& x, std::initializer_list<int64_t> sizes, Axis axis = 0);
std::vector<Tensor> split(const Input& x, int64_t size, Axis axis = 0);
/// Views of at most `count` parts of equal size; the last may be shorter.
std::vector<Tensor> chunk(const Input& x, int64_t count, Axis axis = 0);
/// Fills `parts` with views of equal size, along an axis that their number divides. It calls no malloc.
void chunk_into(std::span<Tensor> parts, const Input& x, Axis axis = 0);
/// A view for each index along an axis, which goes.
std::vector<Tensor> unbind(const Input& x, Axis axis = 0);

/// Adds `value` before and after each axis, from the last: {left, right, top, bottom}. Negative amounts crop.
Tensor pad(const Input& x, ArrayRef<int64_t> amounts, Scalar value = 0);

/// What lies beyond an edge: zeros, the mirror image about it, the edge itself, or the far side.
enum class PadMode : std::uint8_t { Zeros, Reflect, Replicate, Circular };
Tensor pad(const Input& x, ArrayRef<int64_t> amounts, PadMode mode);

/// Copies of the whole, so many along each axis. More counts than axes add some in front; `tile` takes fewer too.
Tensor repeat(const Input& x, const Shape& counts);
Tensor tile(const Input& x, const Shape& counts);
/// Each slice along an axis so many times in a row, or as often as its item of an int64 vector says. Without an axis,
/// x is flattened.
Tensor repeat_interleave(const Input& x, const Operand& counts, std::optional<Axis> axis = {});

/// Moves the elements on along the axes, and those that leave come in at the front. Without axes, as if x were flat.
Tensor roll(const Input& x, const Shape& shifts, const Shape& axes = {});

/// Which of the first two vectors runs along the first axis of a grid: the first, or the second.
enum class Indexing : std::uint8_t { IJ, XY };
/// Views of each vector's values at the points of the grid that they span.
std::vector<Tensor> meshgrid(ArrayRef<Tensor> vectors, Indexing indexing = Indexing::IJ,
                             Location where = Location::current());

/// [..., channels × factor², height, width] to [..., channels, height × factor, width × factor].
Tensor pixel_shuffle(const Input& x, Integer factor);

/// A copy with the given axes reversed.
Tensor flip(const Input& x, const Shape& axes);

/// Each matrix with zeros above, or below, the given diagonal.
Tensor tril(const Input& x, int64_t diagonal = 0);
Tensor triu(const Input& x, int64_t diagonal = 0);

}  // namespace backtape
