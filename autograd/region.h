#pragma once

// Gradients that touch only a part of a tensor. Making each a whole tensor would make a loop over x[i] quadratic.

#include <backtape/autograd/tape.h>

namespace backtape::detail {

/// Where a view lies in a larger tensor.
struct Region {
  Shape whole;
  /// The strides of the whole that the rest refers to. It is empty for a box, a range on each axis, which is
  /// given for row-major order and can be found in any other.
  Shape layout;
  Shape shape;
  Shape strides;
  int64_t offset = 0;

  bool is_box() const { return layout.empty(); }
  /// A box again, in a tensor where the whole lies at `outer`.
  Region within(const Region& outer) const;
};

/// A gradient that is 0 outside a region.
struct Part {
  Region region;
  Tensor gradient;
};

/// Hands such a gradient to the sweep, as `BackwardStep::give` does a whole one.
void give_part(BackwardStep& step, std::size_t input, const Part& part);

/// The backward rule of a view or a copy of a region.
struct RegionRule {
  Region region;
  void operator()(BackwardStep& step) const { give_part(step, 0, {region, step.grad()}); }
  bool locate(Region& box) const {
    if (region.is_box()) box = box.within(region);
    return region.is_box();
  }
};

/// Adds a part in place, unrecorded, to a total that has its region's layout.
void add_into(const Tensor& total, const Part& part);

// These take time in proportion to the regions, if nothing else holds the whole. All are recorded.

/// A copy of the region.
Tensor read_region(const Tensor& whole, const Region& region);
/// The whole with zeros in the region.
Tensor cleared(const Tensor& whole, const Region& region);
/// The total, or zeros if it is undefined, with the parts added.
Tensor with_parts(const Tensor& total, std::span<const Part> parts);

}  // namespace backtape::detail
