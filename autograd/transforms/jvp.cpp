// Forward mode. A tensor wraps its value and its tangent, and each primitive's kind gives its results' tangents.

#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/transforms/functional.h>
#include <backtape/autograd/transforms/lists.h>

namespace backtape {
namespace {

using namespace detail;

class ForwardMode final : public Transform {
 public:
  explicit ForwardMode(Location caller) : Transform("jvp", Type::Forward, caller) {}

  Values apply(const Primitive& op, Inputs wrapped) override {
    if (op.category() == Category::Fused) return {};
    Values inputs;
    Values tangents;
    inputs.reserve(wrapped.size());
    tangents.reserve(wrapped.size());
    bool is_on_tape = is_transforming();
    for (const Tensor* x : wrapped) {
      const Wrapper* const wrapper = unwrap(*x);
      inputs.push_back(wrapper != nullptr ? wrapper->value : *x);
      tangents.push_back(wrapper != nullptr ? wrapper->tangent : Tensor());
      is_on_tape |= needs_gradient(inputs.back()) || needs_gradient(tangents.back());
    }
    Values values = op.dispatch(addresses_of(inputs));
    if (!any_floats(std::span(values).first(op.result_count(values.size())))) return values;

    const Override recording(context.grad_enabled, is_grad_enabled() && is_on_tape);  // or rules may call kernels
    Values found = op.tangents({op, inputs, tangents, values});
    for (size_t i = 0; i < found.size(); ++i) {
      if (!is_floating(values[i].dtype()) || !found[i].defined()) continue;
      if (context.observer != nullptr) notify_produced(found[i]);
      // A write into a view writes the tangent too, so tangents may share memory only where their values do.
      const bool are_views = share_storage(values[i], inputs[0]) && share_storage(found[i], tangents[0]);
      values[i] = dual(std::move(values[i]), are_views || is_sole_owner(found[i]) ? found[i] : found[i].clone());
    }
    return values;
  }

  /// A copy, so that the function cannot change the caller's tensors.
  Tensor argument(const Tensor& x, const Tensor& tangent) const {
    // A gradient that is taken inside must know that it depends on the tangent's history too.
    const Tensor value = is_grad_enabled() && tangent.requires_grad() ? tangent.clone().copy_(x) : x.clone();
    Tensor both = dual(value, tangent.clone());
    share_history(both, value);
    return both;
  }

 private:
  Tensor dual(Tensor value, Tensor tangent) const {
    Tensor appearance = alias(value);
    return wrap(std::move(appearance), std::move(value), std::move(tangent));
  }
};

}  // namespace

Duals detail::push_forward(const ListFunction& function, Tensors inputs, const Tensors& tangents, Location where) {
  const auto transform = std::make_shared<ForwardMode>(where);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!tangents[i].defined()) continue;
    const OpScope scope("jvp", where);
    require_floating(inputs[i]);
    inputs[i] = transform->argument(inputs[i], tangents[i].to(inputs[i].dtype()));
  }
  Duals outputs;
  {
    const Transform::Scope running(*transform);
    outputs.values = function(inputs);
    // An op refuses an outdated view, and peels off the wrappers of transforms that have ended.
    const OpScope scope("jvp", where);
    for (Tensor& output : outputs.values) output = output.clone();
  }
  for (Tensor& output : outputs.values) {
    const Wrapper* const wrapper = transform->unwrap(output);
    outputs.tangents.push_back(wrapper != nullptr ? wrapper->tangent : Tensor());
    if (wrapper != nullptr) output = Tensor(wrapper->value);
  }
  return outputs;
}

ValueAnd<Tensor> jvp(const TensorFunction& function, const Tensors& inputs, const Tensors& v, Location where) {
  require_alike("jvp", inputs, v);
  const auto [values, tangents] =
      push_forward([&](const Tensors& at) { return Tensors{function(at)}; }, inputs, v, where);
  return {values[0], tangents[0].defined() ? tangents[0] : zeros_like(values[0])};
}

ValueAnd<Tensor> jvp(const TensorFunction& function, const Tensor& input, const Tensor& v, Location where) {
  return jvp(function, Tensors{input}, Tensors{v}, where);
}

}  // namespace backtape
