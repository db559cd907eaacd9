#pragma once

// A plan runs a simplified program: small steps on the register machine, element-wise ones fused, and the others as
// they are. Nothing in it changes once it is made, so many threads may run it.

#include <backtape/autograd/compiler/fusion.h>
#include <backtape/autograd/compiler/machine.h>

#include <variant>

namespace backtape::detail {

class Plan {
 public:
  /// What a forward pass leaves for backward.
  struct Residuals {
    pool::Vector<Saved> tensors;
    Saved registers;
    const kernels::Instruction* next = nullptr;
  };

  /// `notes`, if given, gets a word on how each step is run.
  explicit Plan(const Program& program, std::vector<std::string>* notes = nullptr);

  bool has_backward() const { return passes_.size() > 1; }
  /// Each output has memory of its own. It fills `residuals` if it has a backward pass.
  Values forward(Inputs inputs, Residuals* residuals) const;
  Values backward(const Residuals& residuals, Inputs upstream) const;

 private:
  friend class Planner;

  /// A place for a value that is a tensor.
  using Slot = std::uint32_t;
  struct Read {
    Slot slot;
    bool is_last = false;  // the slot is then emptied, so that the memory may be used again
  };

  struct Apply {
    Step step;
    std::shared_ptr<const Primitive> primitive;
    ValueType first_result;
  };
  struct Load {
    std::uint32_t transfer;
  };
  struct Store {
    std::uint32_t transfer;
    ValueType type;
  };
  struct Task {
    std::variant<Apply, Load, Store, Fusion> work;
    std::vector<Read> reads;
    std::vector<Slot> writes;
  };
  struct Pass {
    std::vector<Slot> inputs;
    std::vector<std::pair<Slot, Tensor>> constants;
    std::vector<Task> tasks;
    std::vector<std::pair<Read, bool>> outputs;  // and whether each must be contiguous
  };

  Values run(const Pass& pass, Inputs inputs, Values& slots, Machine::State& state) const;

  std::vector<Pass> passes_;
  std::vector<Slot> residuals_;
  std::size_t slot_count_ = 0;
  Machine machine_;
};

}  // namespace backtape::detail
