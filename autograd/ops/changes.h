#pragma once

// The checks that changes in place share.

#include <backtape/autograd/tensor.h>

namespace backtape::detail {

/// Whether the tape or a transform must see a write.
bool is_followed(const Tensor& target, const Tensor& values);
/// Throws if nothing but this handle would see a change to it.
void require_view(const Tensor& temporary);
/// Throws if arithmetic in place would have to cut its result down to the target's type.
void require_holdable(const Tensor& target, DType result);

}  // namespace backtape::detail
