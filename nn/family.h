#pragma once

// Finds a layer that its model forgot to register. Such a layer is a tree of its own, whose parameters
// get gradients although nothing has ever asked for them.

#include <backtape/autograd/tensor.h>

namespace backtape::nn {

/// One module's place in its tree. Unlike the module, it never moves.
struct Family {
  std::shared_ptr<Family> parent;
  std::atomic<bool> listed = false;

  Family& root() { return parent ? parent->root() : *this; }
};

/// Makes backward throw if it reaches this parameter of an unlisted tree, and also one of a listed tree.
void watch_parameter(const Tensor& parameter, std::shared_ptr<Family> family, std::string name);

/// Counts a parameter's tree as listed.
void mark_listed(const Tensor& parameter);

/// Throws if this thread's last backward pass reached an unlisted tree.
void require_no_stray_parameter();

}  // namespace backtape::nn
