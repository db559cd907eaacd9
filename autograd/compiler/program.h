#pragma once

// A program is a list of primitives on numbered values, each of which is computed once and never changed.

#include <backtape/autograd/primitive.h>

namespace backtape::detail {

using ValueId = std::uint32_t;
/// Stands for an undefined tensor.
inline constexpr ValueId kNoValue = ~0U;

struct ValueType {
  DType dtype;
  Shape shape;
  int64_t numel;
};

/// A primitive that any number of steps share.
struct Operation {
  std::shared_ptr<const Primitive> primitive;
  Category category;
  std::vector<double> attributes;
  bool is_comparable;  // they say all about it
};

struct Step {
  std::uint32_t operation;
  std::uint32_t first_operand;
  std::uint32_t operand_count;
  ValueId first_value;
  std::uint32_t value_count;
  bool is_recorded;     // gradients flow through it
  bool stops_tangents;  // it ran under a user's NoGradGuard
  bool is_in_backward;
  const char* name;  // of the op that the user called
  Location where;
};

struct Program {
  static constexpr std::uint32_t kNone = ~0U;
  struct Value {
    std::uint32_t type;              // kNone for a residual that is left out
    std::uint32_t constant = kNone;  // its place in `constants`
  };
  struct Output {
    ValueId value;
    bool is_contiguous;
  };
  /// If a backward pass follows, where its steps, its gradients from above and its own gradients start.
  struct Backward {
    std::size_t first_step, first_input, first_output;
  };

  std::span<const ValueId> operands_of(const Step& step) const {
    return {operands.data() + step.first_operand, step.operand_count};
  }
  const Operation& operation_of(const Step& step) const { return operations[step.operation]; }
  const ValueType& type_of(ValueId value) const { return types[values[value].type]; }
  bool is_defined(ValueId value) const { return value != kNoValue && values[value].type != kNone; }
  /// Null unless the value is a constant.
  const Tensor* constant_of(ValueId value) const {
    return values[value].constant == kNone ? nullptr : &constants[values[value].constant];
  }
  /// Nothing unless the step is element-wise.
  std::optional<Formula> formula_of(const Step& step) const;
  /// How often each value is an operand or an output.
  std::vector<std::uint32_t> use_counts() const;

  /// Calls `rewrite(step)` for each in turn, to append whatever takes its place.
  void rewrite_steps(const std::function<void(const Step&)>& rewrite);

  std::vector<Operation> operations;
  std::vector<ValueType> types;
  std::vector<Value> values;
  Tensors constants;
  std::vector<ValueId> operands;
  std::vector<Step> steps;
  std::vector<ValueId> inputs;
  std::vector<Output> outputs;
  std::optional<Backward> backward;
};

/// Until the end of the scope, errors name the step's op and the line that called it.
class [[nodiscard]] StepScope {
 public:
  explicit StepScope(const Step& step) : scope_(step.name, step.where, step.is_in_backward) {}

 private:
  Override<const OpScope*> outermost_{context.op, nullptr};
  CallerGuard own_line_{{}};
  OpScope scope_;
};

/// Dispatches each step, so that the tape and any transforms see it as they would have seen the function.
Tensors interpret(const Program& program, const Tensors& inputs);

/// The first place at which two programs differ, in words, or nothing.
std::optional<std::string> first_difference(const Program& a, const Program& b);

/// A line for each step, with its note if there are any.
std::string listing_of(const Program& program, std::span<const std::string> notes);

/// Without common, dead and idle steps, and with cheap values computed again for backward. It is only fit to be run.
/// Backward will not read the inputs that are `changed` after the call.
Program simplified(Program program, std::span<const std::size_t> changed);

/// Sums over large products of small factors without making those products. It leaves dead steps behind.
void factor_sums(Program& program);

/// A copy in which what `expand` repeats is still held once.
Tensor snapshot(const Tensor& x);
/// Whether two snapshots have the same type, shape and bytes.
bool are_identical(const Tensor& a, const Tensor& b);

}  // namespace backtape::detail
