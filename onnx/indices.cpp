// Ops that move elements to places that a tensor names.

#include <backtape/onnx/rules.h>

namespace backtape::onnx {
namespace {

Value selected_slices(Call& call, int64_t axis) {
  const Operand& index = call.inputs[1];
  return node("Gather", {call.inputs[0], index.rank() == 1 ? Value(index) : flattened(index)}, {{"axis", axis}});
}

Value scatter_rule(Call& call) {
  const int64_t axis = call.integer();
  Value index = call[1];
  if (call.flag()) {
    Ints along_axis(call.shape.size(), 1);
    along_axis[axis] = -1;
    index = node("Expand", {node("Reshape", {index, along_axis}), node("Shape", {call[2]}, {}, kInt64)});
  }
  return node("ScatterElements", {call[0], index, call[2]},
              {{"axis", axis}, {"reduction", call.flag() ? "add" : "none"}});
}

Value scatter_product_rule(Call& call) {
  return node("ScatterElements", {call[0], call[1], call[2]}, {{"axis", call.integer()}, {"reduction", "mul"}});
}

Value scaled_rows_rule(Call& call) {
  call.samples();  // the type
  return cast(selected_slices(call, 0), call.type) * call.real();
}

}  // namespace

Rules index_rules() {
  return {{"index_select", [](Call& call) { return selected_slices(call, call.integer()); }},
          {"gather", [](Call& call) { return node("GatherElements", {call[0], call[1]}, {{"axis", call.integer()}}); }},
          {"scatter", scatter_rule},
          {"scatter_product", scatter_product_rule},
          {"scaled_rows", scaled_rows_rule},
          {"one_hot",
           [](Call& call) { return is_equal(unsqueezed(call[0], {-1}), range(call.sizes.number(call.samples()))); }}};
}

}  // namespace backtape::onnx
