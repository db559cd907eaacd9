// Ops that move elements to places that the shapes alone decide.

#include <backtape/onnx/rules.h>

#include <cmath>

namespace backtape::onnx {
namespace {

constexpr double kBeyondAnyAxis = 0x1p62;

Value reshape_rule(Call& call) {
  const Operand* x = call.inputs.data();
  while (const Call* const earlier = x->made_by("reshape")) x = earlier->inputs.data();
  return are_same(x->shape, call.shape) ? Value(*x) : call.sizes.reshaped(*x, call.shape);
}

Value permute_rule(Call& call) {
  Ints order = call.list();
  const Operand* x = call.inputs.data();
  for (; x->made_by("permute") != nullptr; x = x->source->inputs.data()) {
    for (int64_t& axis : order) axis = static_cast<int64_t>(x->source->attributes[axis][0]);
  }
  return std::ranges::is_sorted(order) ? Value(*x) : node("Transpose", {*x}, {{"perm", order}});
}

Value expand_rule(Call& call) {
  const Operand& x = call.inputs[0];
  if (are_same(x.shape, call.shape)) return x;
  SampledShape shape = call.shape;
  for (size_t back = 1; back <= x.shape.size(); ++back) {
    if (are_same(x.shape[x.shape.size() - back], shape[shape.size() - back])) shape[shape.size() - back] = 1;
  }
  return node("Expand", {x, call.sizes.list(shape)});
}

Value slice_rule(Call& call) {
  const auto bound = [&] {
    return call.samples().apply([](double x) { return std::clamp(x, -kBeyondAnyAxis, kBeyondAnyAxis); });
  };
  const int64_t axis = call.integer();
  const Samples start = bound();
  const Samples step = bound();
  const Samples stop = bound();
  const Operand& x = call.inputs[0];
  if (std::isnan(stop[0])) {
    if (const auto cell = axis == 0 && start.max() == -1 && is_fixed(start) ? last_lstm_cell(x) : std::nullopt)
      return *cell;
    return node("Gather", {x, call.sizes.number(start)}, {{"axis", axis}});
  }
  if (start.max() == 0 && is_fixed(start) && step.max() == 1 && stop.min() == kBeyondAnyAxis) return x;
  return node("Slice", {x, call.sizes.list({start}), call.sizes.list({stop}), Ints{axis}, call.sizes.list({step})});
}

Value unfold_rule(Call& call) {
  const int64_t axis = call.integer();
  const Value size = call.sizes.number(call.samples());
  const Operand& x = call.inputs[0];
  const Value starts = node("Range", {0.0, size_of(x, axis) - size + 1.0, call.sizes.number(call.samples())});
  Ints order = axes_from(0, x.rank() + 1);
  std::rotate(order.begin() + axis + 1, order.begin() + axis + 2, order.end());
  return node("Transpose", {node("Gather", {x, unsqueezed(starts, {1}) + range(size)}, {{"axis", axis}})},
              {{"perm", order}});
}

Value cat_rule(Call& call) {
  std::vector<Term> parts;
  for (const Value& part : call.inputs) parts.emplace_back(cast(part, call.type));
  return parts.size() == 1 ? call.inputs[0] : node("Concat", parts, {{"axis", call.integer()}});
}

Values split_rule(Call& call) {
  if (auto states = lstm_states(call)) return *states;
  const int64_t axis = call.integer();
  const SampledShape sizes = call.sampled_list();
  const Value& x = call.inputs[0];
  if (sizes.size() == 1) return {x};
  return x.graph->add("Split", {x, call.sizes.list(sizes)}, {{"axis", axis}}, std::vector(sizes.size(), x.type));
}

Value pad_rule(Call& call) {
  SampledShape amounts = call.sampled_list();
  std::ranges::copy(call.sampled_list(), std::back_inserter(amounts));
  return node("Pad", {call[0], call.sizes.list(amounts), call[1]});
}

Value flip_rule(Call& call) {
  const Ints axes = call.list();
  if (axes.empty()) return call.inputs[0];
  const Ints backwards(axes.size(), -1);
  return node("Slice", {call.inputs[0], backwards, Ints(axes.size(), -INT64_MAX), axes, backwards});
}

Rule triangle_rule(int64_t upper) {
  return
      [upper](Call& call) { return node("Trilu", {call[0], call.sizes.number(call.samples())}, {{"upper", upper}}); };
}

Value diagonal_rule(Call& call) {
  const double offset = call.real();
  const Value rows = call.sizes.number(call.samples());
  const Value columns = call.sizes.number(call.samples());
  const int64_t last = call.inputs[0].rank() - 1;
  if (call.flag()) {
    // Element i lies in row i above the diagonal, and in column i below it.
    const Value missing = unsqueezed((offset >= 0 ? rows : columns) - size_of(call[0], last), {0});
    const Value padded = node("Pad", {call[0], node("Concat", {Ints(2 * last + 1, 0), missing}, {{"axis", 0}})});
    return choose(is_equal(range(columns), unsqueezed(range(rows), {1}) + offset),
                  unsqueezed(padded, {offset >= 0 ? -1 : -2}), 0.0);
  }
  const Value length = node("Min", {rows + std::min(offset, 0.0), columns - std::max(offset, 0.0)});
  const Value places = range(length) * (columns + 1.0) + (columns * std::max(-offset, 0.0) + std::max(offset, 0.0));
  Ints flat(last, 0);  // a size of 0 keeps the input's
  flat.back() = -1;
  return node("Gather", {node("Reshape", {call.inputs[0], flat}), places}, {{"axis", -1}});
}

/// A detail::Region, as the places of its elements in the whole's memory.
class RegionPlaces {
 public:
  explicit RegionPlaces(Call& call) : sizes_(call.sizes), whole_(call.sampled_list()) {
    const auto in_first_probe = [](const SampledShape& sampled) {
      Shape shape;
      for (const Samples& size : sampled) shape.push_back(static_cast<int64_t>(size[0]));
      return shape;
    };
    order_ = axes_from(0, std::ssize(whole_));
    if (const Shape layout = in_first_probe(call.sampled_list()); !layout.empty()) {
      if (!detail::is_dense(in_first_probe(whole_), layout)) refuse("a change to a tensor with gaps");
      const Shape order = detail::memory_order(in_first_probe(whole_), layout);
      order_.assign(order.begin(), order.end());
    }
    const SampledShape shape = call.sampled_list();
    const SampledShape strides = call.sampled_list();
    places = sizes_.number(call.samples());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      places = unsqueezed(places, {-1});
      if (shape[axis].max() != 1) places = places + range(sizes_.number(shape[axis])) * sizes_.number(strides[axis]);
    }
  }

  Value in_memory(const Value& whole) const { return flattened(in_order(whole, order_)); }
  Value scattered(const Value& whole, const Value& values, const char* reduction) const {
    const Value each = node("Expand", {widened(cast(values, whole.type)), node("Shape", {places})});
    const Value memory = node("ScatterElements", {in_memory(widened(whole)), flattened(places), flattened(each)},
                              {{"reduction", reduction}});
    SampledShape shape;
    Ints back(order_.size());
    for (const int64_t axis : order_) back[axis] = std::ssize(shape), shape.push_back(whole_[axis]);
    return in_order(sizes_.reshaped(memory, shape), back);
  }

  Value places;

 private:
  static Value in_order(const Value& x, const Ints& order) {
    return std::ranges::is_sorted(order) ? x : node("Transpose", {x}, {{"perm", order}});
  }

  Sizes& sizes_;
  SampledShape whole_;
  Ints order_;
};

Value region_rule(Call& call) {
  const RegionPlaces region(call);
  return node("Gather", {region.in_memory(call.inputs[0]), region.places});
}

Value added_parts_rule(Call& call) {
  Value total = call.inputs[0];
  if (!total.defined())
    total = node("Expand", {call.sizes.number(Samples(0.0, 1), call.type), call.sizes.list(call.shape)});
  for (size_t i = 1; i < call.inputs.size(); ++i) total = RegionPlaces(call).scattered(total, call.inputs[i], "add");
  return total;
}

}  // namespace

Rules view_rules() {
  return {{"reshape", reshape_rule},
          {"permute", permute_rule},
          {"expand", expand_rule},
          {"slice", slice_rule},
          {"unfold", unfold_rule},
          {"cat", cat_rule},
          {"split", split_rule},
          {"pad", pad_rule},
          {"flip", flip_rule},
          {"tril", triangle_rule(0)},
          {"triu", triangle_rule(1)},
          {"diagonal", diagonal_rule},
          {"view", region_rule},
          {"copy_", [](Call& call) { return RegionPlaces(call).scattered(call.inputs[0], call.inputs[1], "none"); }},
          {"add_parts", added_parts_rule}};
}

}  // namespace backtape::onnx
