// A fused op's backward calls kernels, which a trace cannot see. So the whole of it becomes one step.

#include <backtape/autograd/compiler/list_step.h>
#include <backtape/autograd/dispatch.h>

namespace backtape::detail {
namespace {

/// Takes the op's inputs, its values and the result's gradient, and gives the gradients that are needed.
struct BackwardKernels {
  kinds::Fused kind;
  std::shared_ptr<const Primitive> op;
  std::vector<std::uint8_t> needs;

  Values gradients(Inputs inputs, const auto& rule) const {
    Values own;
    own.reserve(inputs.size());
    for (const Tensor* x : inputs) own.push_back(*x);
    const std::span<const Tensor> all = own;
    ListStep step(all.first(needs.size()), all.subspan(needs.size(), all.size() - needs.size() - 1), all.last(1),
                  needs);
    rule(step);
    std::erase_if(step.gradients, [](const Tensor& gradient) { return !gradient.defined(); });
    return std::move(step.gradients);
  }
  Values run(Inputs inputs) const {
    return gradients(inputs, [&](ListStep& step) { op->backward(step); });
  }
  Values composed(Inputs inputs) const {
    return gradients(inputs, [&](ListStep& step) { differentiate_composition(*op, step); });
  }
  static void backward(ReverseStep& /*step*/) { fail("it was compiled without {{.create_graph = true}}"); }
};

}  // namespace

void trace_backward_kernels(const Primitive& op, size_t value_count, ReverseStep& step) {
  BackwardKernels kernels{"fused_backward", op.copy(), {}};
  Values inputs;
  for (size_t i = 0; i < step.input_count(); ++i) {
    inputs.push_back(step.input(i));
    kernels.needs.push_back(static_cast<std::uint8_t>(step.needs(i)));
  }
  inputs.emplace_back();  // no fused op reads its result
  for (size_t i = 1; i < value_count; ++i) inputs.push_back(step.value(i));
  inputs.push_back(step.grad());
  const Values gradients = dispatch(kernels, Inputs(addresses_of(inputs)));
  for (size_t i = 0, next = 0; i < step.input_count(); ++i) {
    if (step.needs(i)) step.give(i, gradients[next++]);
  }
}

}  // namespace backtape::detail
