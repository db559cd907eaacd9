#pragma once

#include <backtape/autograd/transforms/functional.h>

namespace backtape {

/// `function(inputs)`, keeping none of the values that its ops save: backward runs it again to get them,
/// with the thread's generator as it was. What the function captures must live until then. If the second
/// run gives another result, backward throws. Inside a transform it is a plain call.
Tensor checkpoint(const TensorFunction& function, const Tensors& inputs);
Tensor checkpoint(const TensorFunction& function, const Tensor& input);

}  // namespace backtape
