// Products, convolution, pools, resizing and norms.

#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/resample.h>
#include <backtape/onnx/rules.h>

#include <cmath>

namespace backtape::onnx {
namespace {

/// Runtimes want a node's optional inputs left off its end.
std::vector<Term> defined_among(const Values& inputs) {
  std::vector<Term> terms;
  std::ranges::copy_if(inputs, std::back_inserter(terms), &Value::defined);
  return terms;
}

Ints joined(Ints first, const Ints& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// A detail::SlidingWindow.
struct Window {
  explicit Window(Call& call)
      : kernel(call.sampled_list()),
        stride(call.list()),
        padding(call.list()),
        dilation(call.list()),
        image(call.sampled_list()),
        result(call.sampled_list()),
        rounds_up(call.flag()) {}

  size_t axes() const { return stride.size(); }
  int64_t taps(size_t axis) const { return static_cast<int64_t>(fixed(kernel[axis])); }
  int64_t span(size_t axis) const { return (taps(axis) - 1) * dilation[axis] + 1; }
  bool is_padded() const { return std::ranges::max(padding) > 0; }
  bool is_dilated() const { return std::ranges::max(dilation) > 1; }
  bool is_whole_image() const { return are_same(kernel, image) && !is_padded() && !is_dilated(); }

  /// Runtimes disagree on `ceil_mode`. This padding gives its windows at any size, none of which starts in the padding.
  Ints padding_after() const {
    Ints after = padding;
    for (size_t i = 0; i < axes() && rounds_up; ++i) after[i] = std::min(padding[i] + stride[i], span(i)) - 1;
    return after;
  }
  Attributes attributes(const Ints& before, const Ints& after) const {
    Ints sizes;
    for (size_t i = 0; i < axes(); ++i) sizes.push_back(taps(i));
    Attributes all = {{"kernel_shape", sizes}, {"strides", stride}, {"pads", joined(before, after)}};
    if (is_dilated()) all["dilations"] = dilation;
    return all;
  }

  SampledShape kernel;
  Ints stride, padding, dilation;
  SampledShape image, result;
  bool rounds_up;
};

Value padded_images(const Value& x, const Ints& before, const Ints& after, double value) {
  return node("Pad", {x, joined(joined({0, 0}, before), joined({0, 0}, after)), value});
}

Value conv_rule(Call& call) {
  const int64_t gives = call.integer();  // the input, the weight or the result
  if (gives == 1) refuse("the gradient by a weight");
  const Window window(call);
  Attributes attributes = window.attributes(window.padding, window.padding);
  attributes["group"] = call.integer();
  if (gives == 2) return node("Conv", defined_among({call[0], call[1], call[2]}), attributes);
  Ints extra;
  for (size_t i = 0; i < window.axes(); ++i) {
    const Samples last_start = (window.result[i] - 1.0) * static_cast<double>(window.stride[i]);
    extra.push_back(static_cast<int64_t>(fixed(window.image[i] - last_start)) + 2 * window.padding[i] - window.span(i));
  }
  attributes["output_padding"] = extra;
  return node("ConvTranspose", defined_among({call[1], call[0], call[2]}), attributes);
}

Value max_pool_rule(Call& call) {
  const Window window(call);
  if (window.is_whole_image() && !std::ranges::all_of(window.image, is_fixed)) return node("GlobalMaxPool", {call[0]});
  const Ints none(window.axes(), 0);
  // Runtimes refuse a padding as large as the kernel, whatever its dilation.
  if (window.rounds_up && window.is_dilated())
    return node("MaxPool", {padded_images(call[0], window.padding, window.padding_after(), -INFINITY)},
                window.attributes(none, none));
  return node("MaxPool", {call[0]}, window.attributes(window.padding, window.padding_after()));
}

Value avg_pool_rule(Call& call) {
  const Window window(call);
  const bool counts_padding = call.flag() && window.is_padded();
  if (call.flag()) refuse("its gradient");
  if (window.is_dilated()) refuse("an average with dilation");
  Ints after = window.padding_after();
  if (!counts_padding || !window.rounds_up) {
    Attributes attributes = window.attributes(window.padding, after);
    attributes["count_include_pad"] = counts_padding ? 1 : 0;
    return node("AveragePool", {call[0]}, attributes);
  }
  // The padding counts, but not what the last window overhangs.
  for (size_t i = 0; i < window.axes(); ++i) after[i] -= window.padding[i];
  return node("AveragePool", {padded_images(call[0], window.padding, window.padding, 0)},
              window.attributes(Ints(window.axes(), 0), after));
}

/// The windows of an adaptive pool, as a matrix.
Value averaged_along(const Operand& x, int64_t axis, const Value& count) {
  const Value size = size_of(x, axis);
  const Value starts = range(count) * size / count;
  const Value ends = ((range(count) + 1.0) * size + count - 1.0) / count;
  const Value places = unsqueezed(range(size), {1});
  const Value counts = node("And", {is_less(starts - 1.0, places), is_less(places, ends)});
  Ints swapped = axes_from(0, x.rank());
  std::swap(swapped[axis], swapped.back());
  const Value sums = node("MatMul", {node("Transpose", {x}, {{"perm", swapped}}), cast(counts, x.type)});
  return node("Transpose", {sums / cast(ends - starts, x.type)}, {{"perm", swapped}});
}

Value resample_rule(Call& call) {
  using detail::Filter;
  const Operand& x = call.inputs[0];
  const int64_t axis = call.integer();
  const auto filter = static_cast<Filter>(call.integer());
  const Samples from = call.samples();
  const Samples to = call.samples();
  const double factor = call.real();
  if (call.flag()) refuse("its gradient");
  if (filter == Filter::Area) return averaged_along(x, axis, call.sizes.number(to));

  // Resize finds its coordinates in float32, which is exact enough for a whole factor alone.
  if (const Samples ratio = to / from;
      is_fixed(ratio) && ratio[0] == std::floor(ratio[0]) && (factor == 0 || factor == ratio[0])) {
    std::vector<float> scales(x.shape.size(), 1);
    scales[axis] = static_cast<float>(ratio[0]);
    const bool is_nearest = filter == Filter::Nearest;
    return node("Resize", {x, Value(), x.graph->constant(tensor(scales))},
                {{"mode", is_nearest ? "nearest" : "linear"},
                 {"nearest_mode", "floor"},
                 {"coordinate_transformation_mode", is_nearest                 ? "asymmetric"
                                                    : filter == Filter::Linear ? "half_pixel"
                                                                               : "align_corners"}});
  }
  const Value size = cast(size_of(x, axis), kFloat64);
  const Value count = factor > 0 ? cast(size * factor, kInt64) : call.sizes.number(to);
  const Value places = cast(range(count), kFloat64);
  const auto scaled = [&](const Value& place) {
    return factor > 0 ? place / factor : place * size / cast(count, kFloat64);
  };
  const Value exact = filter == Filter::Nearest ? scaled(places)
                      : filter == Filter::Linear
                          ? scaled(places + 0.5) - 0.5
                          : places * (size - 1.0) / node("Max", {cast(count, kFloat64) - 1.0, 1.0});
  const Value source = node("Min", {node("Max", {exact, 0.0}), size - 1.0});
  const auto taken = [&](const Value& place) { return node("Gather", {x, cast(place, kInt64)}, {{"axis", axis}}); };
  if (filter == Filter::Nearest) return taken(source);
  const Value beyond =
      unsqueezed(cast(source - cast(cast(source, kInt64), kFloat64), x.type), axes_from(1, x.rank() - axis));
  return taken(source) * (1.0 - beyond) + taken(node("Min", {source + 1.0, size - 1.0})) * beyond;
}

/// The primitive takes 1 over the deviation, which is mostly made from the variance itself.
Value batch_norm_rule(Call& call) {
  call.samples();  // whether it trains
  const double eps = call.real();
  const Call* const root = call.inputs[4].made_by("rsqrt");
  const Call* const sum = root != nullptr ? root->inputs[0].made_by("add") : nullptr;
  const Value variance = sum != nullptr ? (*sum)[0] : 1.0 / (call[4] * call[4]);
  return node("BatchNormalization", {call[0], call[1], call[2], call[3], variance},
              {{"epsilon", sum != nullptr ? eps : 0.0}});
}

Value group_norm_rule(Call& call) {
  const Operand& x = call.inputs[0];
  const int64_t groups = call.integer();
  const Attributes attributes = {{"epsilon", call.real()}};
  if (x.rank() > 2 && fixed(x.shape[1]) == static_cast<double>(groups))
    return node("InstanceNormalization", {x, call[1], call[2]}, attributes);
  const Value unit = node("InstanceNormalization",
                          {node("Reshape", {x, Ints{0, groups, -1}}), x.graph->constant(ones({groups}, x.type)),
                           x.graph->constant(zeros({groups}, x.type))},
                          attributes);
  const Ints further = axes_from(1, x.rank() - 1);
  return node("Reshape", {unit, node("Shape", {x}, {}, kInt64)}) * unsqueezed(call[1], further) +
         unsqueezed(call[2], further);
}

Value distances_rule(Call& call) {
  const Value gaps = unsqueezed(call[0], {-2}) - unsqueezed(call[1], {-3});
  return node("Sqrt", {reduced("ReduceSum", gaps * gaps, {-1}, false)});
}

}  // namespace

Rules layer_rules() {
  return {
      {"matmul", [](Call& call) { return node("MatMul", {call[0], call[1]}); }},
      {"linear", [](Call& call) { return node("Gemm", defined_among({call[0], call[1], call[2]}), {{"transB", 1}}); }},
      {"cdist", distances_rule},
      {"det", [](Call& call) { return node("Det", {call[0]}); }},
      {"softmax", [](Call& call) { return node("Softmax", {call[0]}, {{"axis", call.integer()}}); }},
      {"log_softmax", [](Call& call) { return node("LogSoftmax", {call[0]}, {{"axis", call.integer()}}); }},
      {"conv", conv_rule},
      {"max_pool", max_pool_rule},
      {"avg_pool", avg_pool_rule},
      {"resample", resample_rule},
      {"layer_norm",
       [](Call& call) { return node("LayerNormalization", {call[0], call[1], call[2]}, {{"epsilon", call.real()}}); }},
      {"batch_norm", batch_norm_rule},
      {"group_norm", group_norm_rule}};
}

}  // namespace backtape::onnx
