#pragma once

// A trace runs a function on real values, which give every shape, and lists its primitives. It hides the values, so
// that the list cannot depend on them. Ops on constants alone just run.

#include <backtape/autograd/compiler/program.h>
#include <backtape/autograd/transforms/lists.h>
#include <backtape/autograd/transforms/watched.h>

namespace backtape::detail {

/// A function as a program without side effects, and what must happen around that in each call.
struct Traced {
  /// The program's inputs in a call. It makes the draws.
  Tensors inputs_for(Tensors arguments) const;

  /// Takes the arguments, `captured`, then the results of `draws`. Gives the outputs, then new values for `changed`.
  Program program;
  Tensors captured;  // the other tensors from outside that the function reads
  std::vector<std::shared_ptr<const Primitive>> draws;
  std::vector<std::size_t> changed;                     // inputs that it writes to
  std::vector<std::size_t> differentiated;              // inputs that it takes a gradient by
  std::vector<std::pair<WatchedCell, double>> watched;  // as it found them
  std::vector<std::function<void()>> effects;
  bool borrows_memory = false;      // by `from_blob`, which no program could follow
  std::uint64_t first_storage = 0;  // the ids of what it made
  std::uint64_t last_storage = 0;
};

/// Gives the gradients of a function's inputs, from those of its outputs.
using Pullback = std::function<Tensors(const Tensors& inputs, const Tensors& outputs, const Tensors& upstream)>;

/// The function's arguments stand for `samples`, and require gradients where those do. With a pullback the program has
/// a backward pass too, which takes a gradient for each output that requires one.
Traced trace(const ListFunction& function, const Tensors& samples, Location where, const Pullback& pullback = {});

/// A trace that will be read, not run. Fused ops are composed unless it `keeps` them. Ops on constants are listed too,
/// with their values, since those may follow the arguments' sizes.
Traced trace_for_export(const ListFunction& function, const Tensors& samples, Location where,
                        const std::function<bool(const Primitive&)>& keeps);

/// If the target is from outside the function that is being traced, makes the write follow each call, and returns true.
bool write_after_call(const Tensor& target, const Tensor& values);

/// Tells a trace that `grad` is asked for this input.
void note_gradient_by(const Tensor& input);

}  // namespace backtape::detail
