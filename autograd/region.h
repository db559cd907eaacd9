#pragma once

// Gradients that touch only a part of a tensor. Making each a whole tensor would make a loop over x[i] quadratic.

#include <backtape/autograd/primitive.h>

#include <tuple>

namespace backtape::detail {

/// Where a view lies in a larger tensor.
struct Region {
  /// Of a view that shares the whole's memory.
  static Region of(const Tensor& view, const Tensor& whole);

  Shape whole;
  /// The strides of the whole that the rest refers to. It is empty for a box, a range on each axis, which is
  /// given for row-major order and can be found in any other.
  Shape layout;
  Shape shape;
  Shape strides;
  int64_t offset = 0;

  bool is_box() const { return layout.empty(); }
  auto attributes() const { return std::tie(whole, layout, shape, strides, offset); }
  /// A box again, in a tensor where the whole lies at `outer`.
  Region within(const Region& outer) const;
};

/// A gradient that is 0 outside a region.
struct Part {
  Region region;
  Tensor gradient;
};

/// Adds a part in place, unrecorded, to a total that has its region's layout.
void add_into(const Tensor& total, const Part& part);

// These are ops. They take time in proportion to the regions, if nothing else holds the whole.

/// The region, as a view if the whole has its layout.
Tensor view_region(const Tensor& whole, const Region& region);
/// The whole with `values` in the region. If `in_place`, it takes over the whole's memory whoever else holds that.
Tensor overwritten(const Tensor& whole, const Region& region, const Tensor& values, bool in_place = false);
/// The total, or zeros if it is undefined, with the parts added.
Tensor with_parts(const Tensor& total, std::span<const Part> parts);

}  // namespace backtape::detail
