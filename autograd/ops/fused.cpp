#include <backtape/autograd/backward.h>
#include <backtape/autograd/ops/fused.h>

namespace backtape::detail {

void differentiate_composition(BackwardStep& step, std::vector<Tensor> inputs,
                               const std::function<Tensor(const std::vector<Tensor>&)>& composition) {
  // Views stand in for the inputs, which may be one tensor twice or depend on each other.
  std::vector<Tensor> wanted;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (step.needs(i)) wanted.push_back(inputs[i] = inputs[i].reshape(inputs[i].shape()));
  }
  const std::vector<Tensor> gradients = grad({composition(inputs)}, wanted, {step.grad()}, {.create_graph = true}, {});
  for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
    if (step.needs(i)) step.give(i, gradients[next++]);
  }
}

}  // namespace backtape::detail
