#pragma once

// The transforms on lists of tensors, as the library uses them among themselves.

#include <backtape/autograd/wrapper.h>

namespace backtape::detail {

using ListFunction = std::function<Tensors(const Tensors&)>;

struct Duals {
  Tensors values;
  Tensors tangents;
};

/// Forward mode. A tangent is undefined where there is none.
Duals push_forward(const ListFunction& function, Tensors inputs, const Tensors& tangents, Location where);

/// As `grad`, but an input that is undefined, or that no output depends on, gets an undefined gradient.
Tensors gradients_if_any(const Tensors& outputs, const Tensors& inputs, const Tensors& upstream, bool create_graph);

/// vmap over the first axis of some inputs, none of them empty. Undefined inputs and outputs stay so. `work`, if given,
/// is set to the elements that the ops made for each example.
Tensors map_first_axis(const ListFunction& function, const Tensors& inputs, std::span<const std::uint8_t> is_mapped,
                       Transform::Type type, Location where, int64_t* work = nullptr);

}  // namespace backtape::detail
