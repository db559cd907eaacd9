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
    const Primitive* primitive;
    Step step;
  };
  struct Transfer {
    std::uint32_t number;
    bool is_store;
  };
  /// Its reads and writes are the next in its pass's lists.
  struct Task {
    std::variant<Apply, Transfer, std::unique_ptr<const Fusion>> work;
    std::uint32_t reads, writes;
    std::uint32_t type;  // of its first result
  };
  struct Pass {
    std::vector<Slot> inputs;
    std::vector<std::pair<Slot, Tensor>> constants;
    std::vector<Task> tasks;
    std::vector<Read> reads;
    std::vector<Slot> writes;
    std::vector<std::pair<Read, bool>> outputs;  // and whether each must be contiguous
  };

  Values run(const Pass& pass, Inputs inputs, Values& slots, Machine::State& state) const;

  std::vector<Operation> operations_;
  std::vector<ValueType> types_;
  std::vector<Pass> passes_;
  std::vector<Slot> residuals_;
  std::size_t slot_count_ = 0;
  Machine machine_;
};

}  // namespace backtape::detail
