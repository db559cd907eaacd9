#pragma once

#include <backtape/autograd/tape.h>

namespace backtape::detail {

/// The backward rule of a fused op while backward is being recorded: it runs the op's composition on the
/// saved inputs, in the order that `record` got them, and differentiates that.
void differentiate_composition(BackwardStep& step, std::vector<Tensor> inputs,
                               const std::function<Tensor(const std::vector<Tensor>&)>& composition);

}  // namespace backtape::detail
