#include <backtape/autograd/backward.h>
#include <backtape/autograd/entry.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/transforms/functional.h>
#include <backtape/autograd/transforms/lists.h>
#include <backtape/autograd/transforms/recorded_call.h>

#include <algorithm>
#include <set>

namespace backtape {
namespace detail {

RecordedCall::RecordedCall(const TensorFunction& function, const Tensors& given) {
  std::set<const Entry*> own_leaves;
  for (const Tensor& input : given) {
    const Override as_before(context.grad_enabled, was_recording_);
    inputs.push_back(differentiable_stand_in(input));
    if (inputs.back().is_leaf()) own_leaves.insert(inputs.back().impl().edge.entry.get());
  }
  output = function(inputs);
  if (!was_recording_ || !output.requires_grad()) return;
  const auto is_foreign_leaf = [&](const Edge& edge) {
    return edge.entry && edge.entry->is_leaf() && !own_leaves.contains(edge.entry.get());
  };
  differentiable_ = is_foreign_leaf(output.impl().edge);
  for_each_entry({&output.impl().edge, 1}, 0,
                 [&](Entry& entry) { differentiable_ |= std::ranges::any_of(entry.inputs(), is_foreign_leaf); });
}

void RecordedCall::require_one_element(const char* name) const {
  require(output.numel() == 1, "{}: the function gives the shape {}, not one element", name, output.shape());
}

Tensors RecordedCall::pull_back(const Tensors& from, const Tensors& to, const Tensors& upstream) const {
  const bool records = differentiable_ || (was_recording_ && std::ranges::any_of(upstream, needs_gradient));
  return grad(from, to, upstream, {.create_graph = records, .retain_graph = true, .allow_unused = true}, {});
}

Tensors RecordedCall::recorded_gradients(const Tensors& upstream) const {
  return grad({output}, inputs, upstream, {.create_graph = true, .allow_unused = true}, {});
}

Tensor RecordedCall::value() const { return differentiable_ ? output : without_history(output); }

Tensors RecordedCall::value_and_gradients(const char* name) const {
  require_one_element(name);
  Tensors all = pull_back({output}, inputs, {});
  all.insert(all.begin(), value());
  return all;
}

}  // namespace detail

namespace {

using detail::RecordedCall;

ValueAnd<Tensor> only(const ValueAnd<Tensors>& result) { return {result.value, result.derivative[0]}; }

}  // namespace

void detail::require_alike(const char* name, const Tensors& inputs, const Tensors& v) {
  require(inputs.size() == v.size(), "{}: {} inputs have {} vectors", name, inputs.size(), v.size());
  for (size_t i = 0; i < v.size(); ++i) {
    require(inputs[i].shape() == v[i].shape(), "{}: input {} has the shape {}, and its vector {}", name, i,
            inputs[i].shape(), v[i].shape());
  }
}

ValueAnd<Tensors> value_and_grad(const TensorFunction& function, const Tensors& inputs) {
  const Tensors all = RecordedCall(function, inputs).value_and_gradients("value_and_grad");
  return {all[0], {all.begin() + 1, all.end()}};
}

ValueAnd<Tensors> vjp(const TensorFunction& function, const Tensors& inputs, const Tensor& v) {
  const RecordedCall call(function, inputs);
  require(v.shape() == call.output.shape(), "vjp: the value has the shape {}, and the vector {}", call.output.shape(),
          v.shape());
  return {call.value(), call.pull_back({call.output}, call.inputs, {v})};
}

ValueAnd<Tensors> hvp(const TensorFunction& function, const Tensors& inputs, const Tensors& v, Location where) {
  detail::require_alike("hvp", inputs, v);
  try {
    const auto with_gradients = [&](const Tensors& at) {
      return RecordedCall(function, at).value_and_gradients("hvp");
    };
    const auto [values, tangents] = detail::push_forward(with_gradients, inputs, v, where);
    Tensors products;
    for (size_t i = 1; i < values.size(); ++i)
      products.push_back(tangents[i].defined() ? tangents[i] : zeros_like(values[i]));
    return {values[0], products};
  } catch (const DerivativeError&) {
    // A user's rule may be made of other ops of their own, whose rules only reverse mode can run.
    const RecordedCall call(function, inputs);
    return {call.value(), call.pull_back(call.recorded_gradients(), call.inputs, v)};
  }
}

ValueAnd<Tensor> value_and_grad(const TensorFunction& function, const Tensor& input) {
  return only(value_and_grad(function, Tensors{input}));
}
ValueAnd<Tensor> vjp(const TensorFunction& function, const Tensor& input, const Tensor& v) {
  return only(vjp(function, Tensors{input}, v));
}
ValueAnd<Tensor> hvp(const TensorFunction& function, const Tensor& input, const Tensor& v, Location where) {
  return only(hvp(function, Tensors{input}, Tensors{v}, where));
}

}  // namespace backtape
