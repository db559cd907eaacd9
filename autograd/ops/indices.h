#pragma once

// What gathering and scattering share. All indices here have been checked.

#include <backtape/autograd/ops/raw.h>

namespace backtape::detail {

/// `index_select` and `gather`.
Tensor slices_at(const Tensor& x, int64_t axis, const Tensor& index);
Tensor elements_along(const Tensor& x, int64_t axis, const Tensor& index);

/// Adds or copies the slices of `source` into a row-major target, unrecorded. Of repeated indices the last one wins.
void put_slices(const Tensor& target, int64_t axis, const Tensor& indices, const Tensor& source, bool adds);

/// The corner of x that an index covers along all axes but one.
Tensor corner(const Tensor& x, const Tensor& index, int64_t except);

/// The examples' indices into an axis of the given size, as one list of indices into their folded axes.
Tensor folded_indices(const BatchStep& step, size_t input, int64_t size);

/// Throws if a transform hides the values of x, which decide the size of a result.
void require_known_size(const Tensor& x, const char* advice);

/// Calls `visit(place in the indexed array, place in the index)` for each index; both lie in one order.
void for_each_index(const Tensor& indices, AroundAxis around, int64_t length, const auto& visit) {
  const int64_t* const index = data<int64_t>(indices);
  parallel_for(around.outer * around.inner, 3 * indices.numel(), [=](int64_t begin, int64_t end) {
    if (around.inner == 1) {  // the common last axis
      for (int64_t plane = begin; plane < end; ++plane) {
        for (int64_t at = plane * around.length; at < (plane + 1) * around.length; ++at)
          visit(plane * length + index[at], at);
      }
      return;
    }
    for (int64_t plane = begin / around.inner; plane * around.inner < end; ++plane) {
      const int64_t first = std::max<int64_t>(begin - plane * around.inner, 0);
      const int64_t last = std::min(end - plane * around.inner, around.inner);
      for (int64_t row = plane * around.length; row < (plane + 1) * around.length; ++row) {
        for (int64_t j = first; j < last; ++j) {
          const int64_t at = row * around.inner + j;
          visit((plane * length + index[at]) * around.inner + j, at);
        }
      }
    }
  });
}

}  // namespace backtape::detail
