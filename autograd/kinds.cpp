#include <backtape/autograd/backward.h>
#include <backtape/autograd/kinds.h>
#include <backtape/autograd/ops/arithmetic.h>
#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/region.h>

namespace backtape::detail {
namespace {

/// Runs a backward rule on gradients u that stand for any. It gives uᵀJ, which is linear in u, so the gradient of
/// that by u, weighted with the inputs' tangents, is J times those.
class Transposition final : public ForwardCall<ReverseStep> {
 public:
  explicit Transposition(const ForwardStep& step) : ForwardCall(step) {
    for (const Tensor& result : step.values.first(result_count())) {
      // A view lies late on the tape, so the sweep need not search all that came before.
      const DType type = std::max(result.dtype(), kFloat32);
      u_.push_back(zeros({}, type).requires_grad_().expand(result.shape()));
    }
    step.op.backward(*this);
  }

  Values tangents(bool create_graph) const {
    const Tensors found =
        backtape::grad(given_, u_, weights_, {.create_graph = create_graph, .allow_unused = true}, {});
    return {found.begin(), found.end()};
  }

 private:
  const Tensor& grad(size_t result) override { return u_.at(result); }
  bool needs(size_t input) const override { return input < input_count() && step_.tangents[input].defined(); }
  void give_part(size_t input, const Part& part) override { give(input, with_parts({}, {&part, 1})); }
  void give(size_t input, Tensor gradient) override {
    if (!needs(input) || !gradient.defined()) return;
    weights_.push_back(step_.tangents[input].expand(gradient.shape()));
    given_.push_back(std::move(gradient));
  }

  Tensors u_;
  Tensors given_;
  Tensors weights_;
};

}  // namespace

pool::Vector<const Tensor*> addresses_of(std::span<const Tensor> tensors) {
  pool::Vector<const Tensor*> addresses;
  addresses.reserve(tensors.size());
  for (const Tensor& tensor : tensors) addresses.push_back(&tensor);
  return addresses;
}

Values sum_of_terms(const ForwardStep& step, const std::function<Tensor(size_t, const Tensor&)>& term) {
  Tensor total;
  for (size_t i = 0; i < step.tangents.size(); ++i) {
    if (step.tangents[i].defined())
      total = total.defined() ? total + term(i, step.tangents[i]) : term(i, step.tangents[i]);
  }
  const Tensor& result = step.values[0];
  return {(total.shape() == result.shape() ? total : total.expand(result.shape())).to(result.dtype())};
}

Values linear_tangents(const ForwardStep& step, Reads constants) {
  Values inputs(step.inputs.begin(), step.inputs.end());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined() || (i < kFirstValueBit && (constants >> i & 1) != 0)) continue;
    inputs[i] = step.tangents[i].defined() ? step.tangents[i] : lazy_zeros(inputs[i].shape(), inputs[i].dtype());
  }
  return step.op.dispatch(addresses_of(inputs));
}

Values bilinear_tangents(const ForwardStep& step) {
  const auto term = [&](size_t varied, const Tensor& tangent) {
    Values inputs(step.inputs.size());
    for (const size_t i : {0, 1}) {
      inputs[i] = varied < 2 ? step.inputs[i] : lazy_zeros(step.inputs[i].shape(), step.inputs[i].dtype());
    }
    inputs[varied] = tangent;
    return step.op.dispatch(addresses_of(inputs))[0];
  };
  if (step.inputs.size() < 3 || !step.tangents[2].defined() || !step.tangents[1].defined()) {
    return sum_of_terms(step, std::cref(term));
  }
  // The bias's tangent comes free with the weight's.
  const Tensor* const by_second[] = {step.inputs.data(), &step.tangents[1], &step.tangents[2]};
  const Tensor second = step.op.dispatch(by_second)[0];
  return {step.tangents[0].defined() ? term(0, step.tangents[0]) + second : second};
}

Values transposed_backward(const ForwardStep& step) {
  const bool was_recording = is_grad_enabled();
  const Override recording(context.grad_enabled, true);
  return Transposition(step).tangents(was_recording);
}

void differentiate_composition(const Primitive& op, ReverseStep& step) {
  const bool was_recording = is_grad_enabled();
  const Override recording(context.grad_enabled, true);
  Values inputs;
  Tensors wanted;
  for (size_t i = 0; i < step.input_count(); ++i) {
    Tensor& input = inputs.emplace_back(step.input(i));
    // Stand-ins, since the inputs may be one tensor twice or depend on each other.
    if (step.needs(i)) wanted.push_back(input = differentiable_stand_in(input));
  }
  Tensors outputs;
  Tensors upstream;
  for (size_t i = 0; const Tensor& output : op.composed(addresses_of(inputs))) {
    if (step.has_grad(i)) outputs.push_back(output), upstream.push_back(step.grad(i));
    ++i;
  }
  const Tensors gradients = grad(outputs, wanted, upstream, {.create_graph = was_recording, .allow_unused = true}, {});
  const Override as_before(context.grad_enabled, was_recording);
  for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
    if (step.needs(i)) step.give(i, gradients[next++]);
  }
}

}  // namespace backtape::detail
