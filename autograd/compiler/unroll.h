#pragma once

// Turns steps on small tensors into instructions on their elements. Views and `stack` then cost nothing: they only
// rename registers.

#include <backtape/autograd/compiler/machine.h>
#include <backtape/autograd/compiler/program.h>

namespace backtape::detail {

class Unroller {
 public:
  /// `load(value)` adds a load of a value that is a tensor, and returns the number of its transfer.
  Unroller(const Program& program, MachineBuilder& machine, std::function<std::uint32_t(ValueId)> load);

  /// Returns false for a step that must run on tensors.
  bool unroll(const Step& step);

  bool holds(ValueId value) const { return first_lane_[value] != kNone; }
  std::span<const Lane> lanes_of(ValueId value) const {
    return {lanes_.data() + first_lane_[value], static_cast<std::size_t>(program_.type_of(value).numel)};
  }

 private:
  static constexpr std::uint32_t kNone = Program::kNone;

  /// What a linear or bilinear op does with its operands' elements. It works on a list of numbers that starts with
  /// the sources, and that each round adds to.
  struct Pattern {
    struct Source {
      std::uint32_t operand;  // kNone for a constant
      int64_t element;
      double constant;
    };
    struct Round {
      kernels::Opcode opcode;
      std::vector<std::uint32_t> left, right;
    };

    const Step* example;
    bool is_too_long = false;
    std::vector<Source> sources{};
    std::vector<Round> rounds{};
    std::vector<std::uint32_t> results{};
  };
  class Prober;

  bool is_small(ValueId value) const;
  Lane element(ValueId value, int64_t index);
  bool unroll_elementwise(const Step& step);
  bool is_linear_in(const Step& step, std::size_t operand) const;
  bool is_worth_unrolling(const Step& step) const;
  const Pattern& pattern_of(const Step& step);
  bool unroll_linear(const Step& step);

  const Program& program_;
  MachineBuilder& machine_;
  std::function<std::uint32_t(ValueId)> load_;
  std::vector<Lane> lanes_;
  std::vector<std::uint32_t> first_lane_;  // of each value
  std::vector<std::uint32_t> load_of_;
  std::vector<Pattern> patterns_;
  IndexTable known_patterns_;
  Tensor numbers_;  // 1, 2, 3 and so on
  std::vector<Lane> scratch_[3];
};

/// The float type in which most of a program's small steps are.
DType machine_type_for(const Program& program);

}  // namespace backtape::detail
