// Reductions, running totals and ranking.

#include <backtape/onnx/rules.h>

#include <cmath>

namespace backtape::onnx {
namespace {

struct Reduction {
  explicit Reduction(Call& call) {
    const int64_t bits = call.integer();
    for (int64_t axis = 0; axis < call.inputs[0].rank(); ++axis) {
      if ((bits >> axis & 1) != 0) axes.push_back(axis);
    }
    keepdim = call.flag();
  }
  Value operator()(const char* op, const Value& x) const { return reduced(op, x, axes, keepdim); }

  Ints axes;
  bool keepdim;
};

Rule reduction(const char* op) {
  return [op](Call& call) { return Reduction(call)(op, cast(call[0], std::max(call.type, call[0].type))); };
}

Rule truth(const char* op) {
  return [op](Call& call) { return Reduction(call)(op, cast(cast(call.inputs[0], kBool), kFloat32)); };
}

Value mean_of(Call& call) {
  const Reduction reduce(call);
  const Value x = cast(call[0], call.type);
  const bool is_pool = x.type == kFloat32 && reduce.keepdim && !reduce.axes.empty() &&
                       reduce.axes == axes_from(2, call.inputs[0].rank());
  return is_pool ? node("GlobalAveragePool", {x}) : reduce("ReduceMean", x);
}

Value variance_of(Call& call) {
  const Reduction reduce(call);
  const Value x = cast(call[0], call.type);
  const Value offsets = x - reduced("ReduceMean", x, reduce.axes, true);
  return reduce("ReduceSum", offsets * offsets) / call.sizes.number(call.samples(), call.type);
}

Value norm_of(Call& call) {
  const Reduction reduce(call);
  const double p = call.real();
  const Value lengths = node("Abs", {call[0]});
  if (std::isinf(p) || p == 1) return reduce(p == 1 ? "ReduceSum" : "ReduceMax", lengths);
  if (p == 2) return node("Sqrt", {reduce("ReduceSum", call[0] * call[0])});
  return node("Pow", {reduce("ReduceSum", node("Pow", {lengths, p})), 1 / p});
}

Rule running(double start, Value (*combine)(const Value&, const Value&)) {
  return [=](Call& call) {
    const int64_t axis = call.integer();
    SampledShape slice = call.shape;
    slice.erase(slice.begin() + axis);
    const Value first = node("Expand", {call.sizes.number(Samples(start, 1), call.type), call.sizes.list(slice)});
    return first.graph->scan(first, {cast(call[0], call.type)}, axis,
                             [&](const Value& state, const Values& slices) { return combine(state, slices[0]); });
  };
}

Value running_sum(Call& call) {
  const Value axis = call.sizes.number(call.samples());
  return node("CumSum", {cast(call[0], call.type), axis}, {{"reverse", call.integer()}});
}

Rule place_of_extreme(const char* op) {
  return [op](Call& call) {
    const int64_t axis = call.integer();
    if (call.flag()) return call.sizes.reshaped(node(op, {flattened(call[0])}, {}, kInt64), call.shape);
    return node(op, {call[0]}, {{"axis", axis}, {"keepdims", call.integer()}}, kInt64);
  };
}

Values ranked(const Value& x, const Value& count, int64_t axis, int64_t largest) {
  return x.graph->add("TopK", {x, unsqueezed(count, {0})}, {{"axis", axis}, {"largest", largest}}, {x.type, kInt64});
}

Value top_places(Call& call) {
  const int64_t axis = call.integer();
  const Value count = call.sizes.number(call.samples());
  return ranked(call[0], count, axis, call.integer())[1];
}

Value place_of_median(Call& call) {
  const int64_t axis = call.integer();
  const Value lower_half = ranked(call[0], (size_of(call[0], axis) + 1.0) / 2.0, axis, 0)[0];
  const Value is_middle = is_equal(call[0], reduced("ReduceMax", lower_half, {axis}, true));
  return node("ArgMax", {cast(is_middle, kFloat32)}, {{"axis", axis}}, kInt64);
}

/// Counts the elements before each value.
Value sorted_places(Call& call) {
  const Value rows = call.inputs[0].rank() == 1 ? call[0] : unsqueezed(call[0], {-2});
  const Value are_before = node(call.flag() ? "LessOrEqual" : "Less", {rows, unsqueezed(call[1], {-1})}, {}, kBool);
  return reduced("ReduceSum", widened(are_before), {-1}, false);
}

}  // namespace

Value reduced(const char* op, const Value& x, const Ints& axes, bool keepdim) {
  if (axes.empty()) return x;  // ONNX would take that for all
  Attributes attributes = {{"keepdims", keepdim ? 1 : 0}};
  if (std::string_view(op) == "ReduceSum") return node(op, {x, axes}, attributes);
  attributes["axes"] = axes;
  return node(op, {x}, attributes);
}

Rules reduction_rules() {
  return {{"sum", reduction("ReduceSum")},
          {"prod", reduction("ReduceProd")},
          {"amax", reduction("ReduceMax")},
          {"amin", reduction("ReduceMin")},
          {"logsumexp", reduction("ReduceLogSumExp")},
          {"any", truth("ReduceMax")},
          {"all", truth("ReduceMin")},
          {"mean", mean_of},
          {"var", variance_of},
          {"std", [](Call& call) { return node("Sqrt", {variance_of(call)}); }},
          {"norm", norm_of},
          {"cumsum", running_sum},
          {"cumprod", running(1, [](const Value& a, const Value& b) { return a * b; })},
          {"logcumsumexp", running(-INFINITY, log_add_exp)},
          {"argmax", place_of_extreme("ArgMax")},
          {"argmin", place_of_extreme("ArgMin")},
          {"topk", top_places},
          {"median", place_of_median},
          {"searchsorted", sorted_places}};
}

}  // namespace backtape::onnx
