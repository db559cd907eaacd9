// LSTM and GRU. The primitives take gates to which the input is projected already, and ONNX's ops do that themselves.

#include <backtape/autograd/ops/factories.h>
#include <backtape/onnx/rules.h>

namespace backtape::onnx {
namespace {

/// What an LSTM's rule gives after its result.
enum LstmPart : std::uint8_t { AllHidden = 1, AllCells, LastCell };

/// The inputs X, W, R and B. `order` lists our gates as ONNX wants them.
Values weights_for(const Call& call, const Ints& order, const Value& hidden_bias) {
  const Operand& gates = call.inputs[0];
  Graph& graph = *gates.graph;
  const auto rows = static_cast<int64_t>(fixed(gates.shape[2]));
  const int64_t hidden = rows / std::ssize(order);
  Ints places;
  for (const int64_t gate : order)
    std::ranges::copy(axes_from(gate * hidden, (gate + 1) * hidden), std::back_inserter(places));
  const auto reordered = [&](const Value& x) {
    return unsqueezed(
        x.defined() ? node("Gather", {x, graph.constant(tensor(places))}) : graph.constant(zeros({rows}, call.type)),
        {0});
  };
  const auto with = [&](const Value& x, const Value& weight, const Value& bias) {
    return Values{x, reordered(weight), reordered(call[1]),
                  node("Concat", {reordered(bias), reordered(hidden_bias)}, {{"axis", 1}})};
  };
  // A layer's gates are `linear` of the rows of a sequence.
  const Call* const shaped = gates.made_by("reshape");
  const Call* const linear = shaped != nullptr ? shaped->inputs[0].made_by("linear") : nullptr;
  const Call* const flat = linear != nullptr ? linear->inputs[0].made_by("reshape") : nullptr;
  if (flat != nullptr && are_same(flat->inputs[0].shape, {gates.shape[0], gates.shape[1], flat->shape[1]}))
    return with(flat->inputs[0], linear->inputs[1], linear->inputs[2]);
  return with(gates, graph.constant(eye(rows, call.type)), {});
}

Attributes hidden_size(const Call& call) { return {{"hidden_size", static_cast<int64_t>(fixed(call.shape[3]))}}; }

/// From [steps, directions, batch, hidden].
Value of_one_direction(const Value& states) { return node("Squeeze", {states, Ints{1}}); }

Value gru_rule(Call& call) {
  Values inputs = weights_for(call, {1, 0, 2}, call[3]);
  inputs.insert(inputs.end(), {Value(), unsqueezed(call[2], {0})});
  Attributes attributes = hidden_size(call);
  attributes["linear_before_reset"] = 1;
  return unsqueezed(of_one_direction(inputs[0].graph->add("GRU", inputs, attributes, {call.type})[0]), {0});
}

/// ONNX gives the last cell state alone. The others follow from the hidden states.
Value all_cells(const Call& call, const Value& hidden) {
  const Value earlier =
      node("Slice", {node("Concat", {unsqueezed(call[2], {0}), hidden}, {{"axis", 0}}), Ints{0}, Ints{-1}});
  const Value sums = call[0] + node("MatMul", {earlier, node("Transpose", {call[1]})});
  const Values gates = sums.graph->add("Split", {sums}, {{"axis", 2}}, std::vector(4, call.type));
  const Values terms = {node("Sigmoid", {gates[1]}), node("Sigmoid", {gates[0]}) * node("Tanh", {gates[2]})};
  return sums.graph->scan(call[3], terms, 0,
                          [](const Value& cell, const Values& own) { return own[0] * cell + own[1]; });
}

Values lstm_rule(Call& call) {
  Values inputs = weights_for(call, {0, 3, 1, 2}, {});
  inputs.insert(inputs.end(), {Value(), unsqueezed(call[2], {0}), unsqueezed(call[3], {0})});
  const Values outputs = inputs[0].graph->add("LSTM", inputs, hidden_size(call), std::vector(3, call.type));
  const Value hidden = of_one_direction(outputs[0]);
  const Values kinds = {unsqueezed(hidden, {0}), unsqueezed(all_cells(call, hidden), {0})};
  return {node("Concat", {kinds[0], kinds[1]}, {{"axis", 0}}), kinds[0], kinds[1],
          node("Squeeze", {outputs[2], Ints{0}})};
}

}  // namespace

std::optional<Values> lstm_states(const Call& split) {
  const Call* const lstm = split.inputs[0].made_by("lstm_recurrence");
  const bool is_in_halves = split.attributes.size() == 4 && split.attributes[0][0] == 0 && split.attributes[1][0] == 1;
  if (lstm == nullptr || !is_in_halves) return std::nullopt;
  return Values{lstm->results[AllHidden], lstm->results[AllCells]};
}

std::optional<Value> last_lstm_cell(const Operand& sequence) {
  const Call* const squeeze = sequence.made_by("reshape");
  const Call* const split = squeeze != nullptr ? squeeze->inputs[0].made_by("split") : nullptr;
  const Call* const lstm = split != nullptr ? split->inputs[0].made_by("lstm_recurrence") : nullptr;
  if (lstm == nullptr || squeeze->inputs[0].name != lstm->results[AllCells].name ||
      !are_same(sequence.shape, {lstm->shape.begin() + 1, lstm->shape.end()}))
    return std::nullopt;
  return lstm->results[LastCell];
}

Rules recurrent_rules() { return {{"gru_recurrence", gru_rule}, {"lstm_recurrence", lstm_rule}}; }

}  // namespace backtape::onnx
