#pragma once

// Element-wise steps of one shape, and sums of their results, run as one pass.

#include <backtape/autograd/compiler/program.h>
#include <backtape/autograd/cpu/fused.h>

namespace backtape::detail {

/// Steps that are being gathered.
struct FusionGroup {
  /// Whether a step could join a group of its first operand's or its result's shape.
  static bool is_elementwise(const Program& program, const Step& step);
  static bool is_sum(const Program& program, const Step& step);

  Shape shape;
  std::vector<const Step*> steps{};
  std::vector<ValueId> inputs{};
  std::size_t open_values = 0;  // those that later steps or outputs still need

  bool is_full() const;
};

class Fusion {
 public:
  /// It gives the values for which `is_needed_later` holds.
  Fusion(const Program& program, const FusionGroup& group, const std::function<bool(ValueId)>& is_needed_later);

  /// Takes the group's inputs.
  Values run(std::span<const Tensor> inputs) const;

  std::vector<ValueId> results;

 private:
  struct Result {
    ValueType type;
    unsigned summed_axes;
  };

  kernels::FusedKernel kernel_;
  Shape shape_;
  std::vector<Result> result_types_;
};

}  // namespace backtape::detail
