#pragma once

// Ops that put tensors together, take them apart, or rearrange their elements.

#include <backtape/autograd/tensor.h>

namespace backtape {

/// An argument that takes a vector, an array or items in braces, without a copy.
template <class T>
class ArrayRef : public std::span<const T> {
 public:
  ArrayRef(std::initializer_list<T> items) : std::span<const T>(items.begin(), items.size()) {}
  template <std::convertible_to<std::span<const T>> Range>
  ArrayRef(const Range& items) : std::span<const T>(items) {}
  template <std::contiguous_iterator Iterator>
  ArrayRef(Iterator first, Iterator end) : std::span<const T>(first, end) {}
};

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

/// A copy with the given axes reversed.
Tensor flip(const Input& x, const Shape& axes);

/// Each matrix with zeros above, or below, the given diagonal.
Tensor tril(const Input& x, int64_t diagonal = 0);
Tensor triu(const Input& x, int64_t diagonal = 0);

}  // namespace backtape
