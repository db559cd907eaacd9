#pragma once

// The register machine runs steps on a few numbers with no tensor, count or allocation. It stops wherever a tensor is
// loaded into its registers or stored from them.

#include <backtape/autograd/compiler/index_table.h>
#include <backtape/autograd/primitive.h>

namespace backtape::detail {

/// A program for the machine.
class Machine {
 public:
  /// A run that is under way.
  struct State {
    Tensor registers;
    const kernels::Instruction* next = nullptr;
  };

  State start() const;
  /// These two first run up to their stop.
  void load(State& state, std::uint32_t transfer, const Tensor& from) const;
  void store(State& state, std::uint32_t transfer, const Tensor& to) const;

 private:
  friend class MachineBuilder;

  /// An element of a tensor, in row-major order, and a place in the registers.
  struct Move {
    int64_t element;
    std::uint32_t offset;
    std::uint32_t count;  // a load takes this many neighbours, and repeats the last in the other lanes
  };

  void advance(State& state) const;

  DType type_ = kFloat32;
  std::vector<kernels::Instruction> code_;
  std::vector<kernels::MachineFunction> functions_;
  std::vector<std::vector<Move>> transfers_;
  std::vector<std::byte> constants_;  // the first registers
  int64_t bytes_ = 0;
};

/// One number: a lane of a register that is written once. `finish` gives such registers their places.
struct Lane {
  std::uint32_t source;
  std::uint32_t lane;
  bool operator==(const Lane&) const = default;
};

class MachineBuilder {
 public:
  explicit MachineBuilder(DType float_type) : type(float_type) {}

  Lane constant(double value);
  /// These two add a stop, and return the number of its transfer.
  std::uint32_t add_load();
  std::uint32_t add_store(std::span<const Lane> elements);
  /// Makes an earlier load take an element of its tensor.
  Lane loaded(std::uint32_t load, int64_t element, int64_t numel);
  /// Computes each result from the same place of one to three operands.
  void apply(const Formula& formula, std::span<const Lane* const> operands, std::span<Lane> results);

  Machine finish();

  const DType type;

 private:
  using Opcode = kernels::Opcode;
  using Lanes = std::array<Lane, kernels::kMachineLanes>;
  static constexpr std::uint32_t kNone = ~0U;

  /// A register, with the instruction that writes it. One that is a constant or is loaded has Opcode::Same.
  struct Node {
    Opcode opcode;
    bool is_single;  // all its lanes are equal
    std::array<std::uint32_t, 3> operands = {kNone, kNone, kNone};
    std::uint32_t index = kNone;  // of its constant, gathered lanes, function or transfer
  };
  struct Transfer {
    std::vector<std::pair<Machine::Move, std::uint32_t>> loads;
    std::vector<Lane> stores;
  };

  std::uint32_t add(const Node& node);
  bool is_constant(std::uint32_t source) const {
    return nodes_[source].opcode == Opcode::Same && nodes_[source].index != kNone;
  }
  std::uint32_t add_constant(const std::array<double, kernels::kMachineLanes>& values);
  std::uint32_t gathered(const Lane* lanes, int64_t count);
  std::uint32_t compute(const Formula& formula, std::array<std::uint32_t, 3> operands);
  std::uint32_t arithmetic(Opcode opcode, std::uint32_t a, std::uint32_t b = kNone, std::uint32_t c = kNone);
  void for_each_operand(const Node& node, const auto& visit) const;
  std::vector<std::uint32_t> fused_use_counts();

  std::vector<Node> nodes_;
  std::vector<std::array<double, kernels::kMachineLanes>> constants_;
  std::vector<Lanes> gathers_;
  std::vector<kernels::MachineFunction> functions_;
  std::vector<Transfer> transfers_;
  std::vector<std::pair<std::uint32_t, int64_t>> loads_;  // the transfer and the first element of each
  IndexTable known_constants_;
  IndexTable known_gathers_;
  IndexTable known_functions_;
  IndexTable known_loads_;
  std::vector<std::uint32_t> load_nodes_;
};

}  // namespace backtape::detail
