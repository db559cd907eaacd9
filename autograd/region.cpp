#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/region.h>

namespace backtape::detail {
namespace {

bool fits(const Tensor& whole, const Region& region) { return region.is_box() || whole.strides() == region.layout; }

/// A copy of the whole that fits the region.
Tensor laid_out(const Tensor& whole, const Region& region) {
  if (region.is_box()) return copy_of(whole);
  Tensor copy = allocate(region.whole, region.layout, whole.dtype());
  copy_into(copy, whole);
  return copy;
}

/// The whole's elements, in memory that fits the region and may be overwritten.
Tensor owned(const Tensor& whole, const Region& region) {
  return whole.is_sole_owner() && is_dense(whole) && fits(whole, region) ? whole.detach() : laid_out(whole, region);
}

Tensor view_of(const Tensor& whole, const Region& region) {
  if (!region.is_box()) return alias(whole, region.shape, region.strides, region.offset);
  const Region actual = region.within({.whole = {}, .layout = {}, .shape = whole.shape(), .strides = whole.strides()});
  return alias(whole, actual.shape, actual.strides, actual.offset);
}

}  // namespace

Region Region::within(const Region& outer) const {
  // A step of a box moves along one axis alone, so it is found in another layout as an element is.
  Region result{outer.whole, {}, shape, strides, outer.offset};
  if (shape.numel() == 0) return result;
  result.offset += offset_of(offset, outer.shape, outer.strides);
  for (int64_t& stride : result.strides) stride = offset_of(stride, outer.shape, outer.strides);
  return result;
}

Tensor read_region(const Tensor& whole, const Region& region) {
  const Tensor source = fits(whole, region) ? whole : laid_out(whole, region);
  return record_builtin("view", copy_of(view_of(source, region)), {&whole}, RegionRule{region});
}

Tensor cleared(const Tensor& whole, const Region& region) {
  Tensor result = owned(whole, region);
  copy_into(view_of(result, region), zeros({}, whole.dtype()));
  return record_builtin("copy_", std::move(result),
                        wrt(whole, [region](const Tensor& grad) { return cleared(grad, region); }));
}

void add_into(const Tensor& total, const Part& part) {
  const Tensor target = view_of(total, part.region);
  map_into(target, {kernels::of(total.dtype()).binary[kernels::Binary::Add]}, target, part.gradient);
}

Tensor with_parts(const Tensor& total, std::span<const Part> parts) {
  const DType type = parts[0].gradient.dtype();
  Tensor result = total.defined() ? owned(total, parts[0].region) : zeros(parts[0].region.whole, type);
  pool::Vector<const Tensor*> inputs = {&total};
  pool::Vector<Region> regions;
  for (const Part& part : parts) {
    if (!fits(result, part.region)) result = laid_out(result, part.region);
    const bool is_first = !total.defined() && inputs.size() == 1;
    is_first ? copy_into(view_of(result, part.region), part.gradient) : add_into(result, part);
    inputs.push_back(&part.gradient);
    if (is_grad_enabled()) regions.push_back(part.region);
  }
  record_builtin_many("add_parts", {&result, 1}, inputs, [regions = std::move(regions)](BackwardStep& step) {
    for (size_t i = 0; i < regions.size(); ++i) {
      if (step.needs(i + 1)) step.give(i + 1, read_region(step.grad(), regions[i]));
    }
    step.give(0, step.grad());
  });
  return result;
}

}  // namespace backtape::detail
