#include <backtape/autograd/dispatch.h>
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
Tensor owned(const Tensor& whole, const Region& region, bool in_place = false) {
  const bool is_free = in_place || (is_sole_owner(whole) && is_dense(whole));
  return is_free && fits(whole, region) ? alias(whole) : laid_out(whole, region);
}

Tensor view_of(const Tensor& whole, const Region& region) {
  if (!region.is_box()) return alias(whole, region.shape, region.strides, region.offset);
  const Region actual = region.within({.whole = {}, .layout = {}, .shape = whole.shape(), .strides = whole.strides()});
  return alias(whole, actual.shape, actual.strides, actual.offset);
}

/// The same region of each example. It keeps the layout of `whole`, a batch, if that agrees with the region's.
Region in_each(const Region& region, int64_t size, const Tensor& whole) {
  const bool agrees = whole.defined() && whole.strides()[0] > 0 && whole.strides().without(0) == region.layout;
  const int64_t step = region.is_box() ? region.whole.numel()
                       : agrees        ? whole.strides()[0]
                                       : extent(region.whole, region.layout);
  return {region.whole.inserted(0, size), region.is_box() ? Shape() : region.layout.inserted(0, step),
          region.shape.inserted(0, size), region.strides.inserted(0, step), region.offset};
}

struct ViewRegion {
  static constexpr kinds::Rearrangement kind{"view"};
  Region region;

  Tensor run(const Tensor& whole) const {
    return view_of(fits(whole, region) ? whole : laid_out(whole, region), region);
  }
  void transpose(ReverseStep& step) const { step.give_part(0, {region, step.grad()}); }
  Tensor batch(const BatchStep& step) const {
    return view_region(step.inputs[0], in_each(region, step.size, step.inputs[0]));
  }
  auto attributes() const { return std::tie(region); }
};

struct Overwrite {
  static constexpr kinds::Rearrangement kind{"copy_"};
  Region region;
  bool in_place;

  Tensor run(const Tensor& whole, const Tensor& values) const {
    Tensor result = owned(whole, region, in_place);
    write_into(view_of(result, region), values);
    return result;
  }
  void transpose(ReverseStep& step) const {
    if (step.needs(1)) step.give(1, view_region(step.grad(), region).clone());
    if (step.needs(0)) step.give(0, overwritten(step.grad(), region, zeros({}, step.grad().dtype())));
  }
  Tensor batch(const BatchStep& step) const {
    const Tensor whole = step.mapped(0);
    return overwritten(whole, in_each(region, step.size, whole), step.aligned(1, region.shape.size()),
                       in_place && step.is_mapped[0] != 0);
  }
  Overwrite pure() const { return {region, false}; }
  auto attributes() const { return std::tie(region); }
};

/// Takes the total, then a gradient for each region.
struct AddParts {
  static constexpr kinds::Linear kind{"add_parts"};
  pool::Vector<Region> regions;

  Tensor run(Inputs inputs) const {
    const Tensor& total = *inputs[0];
    Tensor result = total.defined() ? owned(total, regions[0]) : zeros(regions[0].whole, inputs[1]->dtype());
    for (size_t i = 0; const Region& region : regions) {
      const Tensor& term = *inputs[++i];
      if (!fits(result, region)) result = laid_out(result, region);
      !total.defined() && i == 1 ? copy_into(view_of(result, region), term) : add_into(view_of(result, region), term);
    }
    return result;
  }
  void transpose(ReverseStep& step) const {
    for (size_t i = 0; i < regions.size(); ++i) {
      if (step.needs(i + 1)) step.give(i + 1, view_region(step.grad(), regions[i]).clone());
    }
    step.give(0, step.grad());
  }
  AddParts batched(int64_t size) const {
    AddParts op = *this;
    for (Region& region : op.regions) region = in_each(region, size, {});
    return op;
  }
  auto attributes() const { return std::tie(regions); }
};

}  // namespace

Region Region::of(const Tensor& view, const Tensor& whole) {
  return {whole.shape(), whole.strides(), view.shape(), view.strides(),
          (data(view) - data(whole)) / element_size(view.dtype())};
}

Region Region::within(const Region& outer) const {
  // A step of a box moves along one axis alone, so it is found in another layout as an element is.
  Region result{outer.whole, {}, shape, strides, outer.offset};
  if (shape.numel() == 0) return result;
  result.offset += offset_of(offset, outer.shape, outer.strides);
  for (int64_t& stride : result.strides) stride = offset_of(stride, outer.shape, outer.strides);
  return result;
}

void add_into(const Tensor& total, const Part& part) { add_into(view_of(total, part.region), part.gradient); }

Tensor view_region(const Tensor& whole, const Region& region) { return dispatch(ViewRegion{region}, whole); }

Tensor overwritten(const Tensor& whole, const Region& region, const Tensor& values, bool in_place) {
  return dispatch(Overwrite{region, in_place}, whole, values);
}

Tensor with_parts(const Tensor& total, std::span<const Part> parts) {
  AddParts op;
  op.regions.reserve(parts.size());
  pool::Vector<const Tensor*> inputs = {&total};
  for (const Part& part : parts) {
    op.regions.push_back(part.region);
    inputs.push_back(&part.gradient);
  }
  return dispatch(op, Inputs(inputs));
}

}  // namespace backtape::detail
