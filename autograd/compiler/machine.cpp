#include <backtape/autograd/compiler/machine.h>
#include <backtape/autograd/storage.h>

#include <algorithm>
#include <cstring>

namespace backtape::detail {
namespace {

using kernels::kMachineLanes;
using std::uint32_t;

/// Calls `body.operator()<T, Element>()` with the types of the registers and of a tensor, which is theirs or bool.
void with_types(DType registers, DType tensor, const auto& body) {
  const auto with_registers = [&]<class T>() {
    tensor == kBool ? body.template operator()<T, bool>() : body.template operator()<T, T>();
  };
  registers == kFloat32 ? with_registers.template operator()<float>() : with_registers.template operator()<double>();
}

}  // namespace

Machine::State Machine::start() const {
  if (code_.empty()) return {};
  State state{allocate({bytes_}, kUInt8), code_.data()};
  std::ranges::copy(constants_, data(state.registers));
  return state;
}

void Machine::advance(State& state) const {
  state.next = kernels::of(type_).run_machine(state.next, data(state.registers), functions_.data());
}

void Machine::load(State& state, uint32_t transfer, const Tensor& from) const {
  advance(state);
  with_types(type_, from.dtype(), [&]<class T, class Element>() {
    for (const Move& move : transfers_[transfer]) {
      T* const lanes = reinterpret_cast<T*>(data(state.registers) + move.offset);
      for (int64_t lane = 0; lane < kMachineLanes; ++lane) {
        const int64_t element = move.element + std::min<int64_t>(lane, move.count - 1);
        lanes[lane] =
            data<Element>(from)[from.is_contiguous() ? element : offset_of(element, from.shape(), from.strides())];
      }
    }
  });
}

void Machine::store(State& state, uint32_t transfer, const Tensor& to) const {
  advance(state);
  with_types(type_, to.dtype(), [&, registers = data(state.registers)]<class T, class Element>() {
    auto* next = data<Element>(to);
    for (const Move& move : transfers_[transfer])
      *next++ = static_cast<Element>(*reinterpret_cast<const T*>(registers + move.offset));
  });
}

uint32_t MachineBuilder::add(const Node& node) {
  nodes_.push_back(node);
  return static_cast<uint32_t>(nodes_.size() - 1);
}

uint32_t MachineBuilder::add_constant(const std::array<double, kMachineLanes>& values) {
  using Bits = std::array<std::uint64_t, kMachineLanes>;
  const auto bits = std::bit_cast<Bits>(values);
  std::uint64_t hash = 0;
  for (const std::uint64_t word : bits) hash = mixed(hash, word);
  const uint32_t found = known_constants_.find_or_add(hash, nodes_.size(), [&](uint32_t other) {
    return std::bit_cast<Bits>(constants_[nodes_[other].index]) == bits;
  });
  if (found < nodes_.size()) return found;
  constants_.push_back(values);
  return add({.opcode = Opcode::Same,
              .is_single = std::ranges::count(bits, bits[0]) == kMachineLanes,
              .index = static_cast<uint32_t>(constants_.size() - 1)});
}

Lane MachineBuilder::constant(double value) { return {add_constant({value, value, value, value}), 0}; }

uint32_t MachineBuilder::add_load() { return add_store({}); }

uint32_t MachineBuilder::add_store(std::span<const Lane> elements) {
  const auto transfer = static_cast<uint32_t>(transfers_.size());
  transfers_.push_back({{}, {elements.begin(), elements.end()}});
  add({.opcode = Opcode::Stop, .is_single = false, .index = transfer});
  return transfer;
}

Lane MachineBuilder::loaded(uint32_t load, int64_t element, int64_t numel) {
  // A pair is more often taken apart than used whole.
  const int64_t width = numel <= 2 ? 1 : kMachineLanes;
  const std::pair key(load, element / width * width);
  const uint32_t index = known_loads_.find_or_add(mixed(mixed(0, load), key.second), loads_.size(),
                                                  [&](uint32_t other) { return loads_[other] == key; });
  if (index == loads_.size()) {
    const auto count = static_cast<uint32_t>(std::min(width, numel - key.second));
    loads_.push_back(key);
    load_nodes_.push_back(add({.opcode = Opcode::Same, .is_single = count == 1}));
    transfers_[load].loads.push_back({{key.second, 0, count}, load_nodes_.back()});
  }
  return {load_nodes_[index], static_cast<uint32_t>(element % width)};
}

/// A register that starts with these lanes. For a single number it has that in all.
uint32_t MachineBuilder::gathered(const Lane* lanes, int64_t count) {
  const bool is_single = std::all_of(lanes + 1, lanes + count, [&](const Lane& lane) { return lane == lanes[0]; });
  if (is_single && nodes_[lanes[0].source].is_single) return lanes[0].source;
  Lanes all;
  bool is_in_place = !is_single;
  bool are_constants = true;
  std::uint64_t hash = 0;
  for (uint32_t i = 0; i < kMachineLanes; ++i) {
    all[i] = lanes[std::min<int64_t>(i, count - 1)];
    is_in_place &= i >= count || all[i] == Lane{lanes[0].source, i};
    are_constants &= is_constant(all[i].source);
    hash = mixed(hash, std::uint64_t{all[i].source} * kMachineLanes + all[i].lane);
  }
  if (is_in_place) return lanes[0].source;
  if (are_constants) {
    std::array<double, kMachineLanes> values{};
    for (int i = 0; i < kMachineLanes; ++i) values[i] = constants_[nodes_[all[i].source].index][all[i].lane];
    return add_constant(values);
  }
  const uint32_t found = known_gathers_.find_or_add(
      hash, nodes_.size(), [&](uint32_t other) { return gathers_[nodes_[other].index] == all; });
  if (found < nodes_.size()) return found;
  gathers_.push_back(all);
  return add({.opcode = Opcode::Gather, .is_single = is_single, .index = static_cast<uint32_t>(gathers_.size() - 1)});
}

/// It moves negations outward until a sum absorbs them, and drops factors of 1. Neither changes a bit of any number.
uint32_t MachineBuilder::arithmetic(Opcode opcode, uint32_t a, uint32_t b, uint32_t c) {
  using enum kernels::Opcode;
  const auto negated = [&](uint32_t x) { return nodes_[x].opcode == Neg ? nodes_[x].operands[0] : kNone; };
  const auto is_one = [&](uint32_t x) {
    return is_constant(x) && nodes_[x].is_single && constants_[nodes_[x].index][0] == 1;
  };
  if (opcode == Neg && negated(a) != kNone) return negated(a);
  if (opcode == Mul && (is_one(a) || is_one(b))) return is_one(a) ? b : a;
  if (opcode == Mul && negated(a) != kNone) return arithmetic(Neg, arithmetic(Mul, negated(a), b));
  if (opcode == Mul && negated(b) != kNone) return arithmetic(Neg, arithmetic(Mul, a, negated(b)));
  if ((opcode == Add || opcode == Sub) && negated(b) != kNone)
    return arithmetic(opcode == Add ? Sub : Add, a, negated(b));
  if (opcode == Add && negated(a) != kNone) return arithmetic(Sub, b, negated(a));
  const auto is_single = [&](uint32_t x) { return x == kNone || nodes_[x].is_single; };
  return add({.opcode = opcode, .is_single = is_single(a) && is_single(b) && is_single(c), .operands = {a, b, c}});
}

uint32_t MachineBuilder::compute(const Formula& formula, std::array<uint32_t, 3> operands) {
  const auto [a, b, c] = operands;
  if (formula.opcode == Opcode::Square) return arithmetic(Opcode::Mul, a, a);
  const uint32_t result = arithmetic(formula.opcode, a, b, c);
  if (formula.opcode != Opcode::Call) return result;
  const kernels::MachineFunction function = {formula.map.kernel, formula.map.parameter, nodes_[result].is_single};
  const auto key_of = [](const kernels::MachineFunction& one) {
    return std::tuple(reinterpret_cast<std::uintptr_t>(one.kernel), std::bit_cast<std::uint64_t>(one.parameter),
                      one.is_single);
  };
  const auto key = key_of(function);
  nodes_[result].index =
      known_functions_.find_or_add(mixed(mixed(0, std::get<0>(key)), std::get<1>(key)), functions_.size(),
                                   [&](uint32_t other) { return key_of(functions_[other]) == key; });
  if (nodes_[result].index == functions_.size()) functions_.push_back(function);
  return result;
}

void MachineBuilder::apply(const Formula& formula, std::span<const Lane* const> operands, std::span<Lane> results) {
  if (formula.opcode == Opcode::Same) return (void)std::copy_n(operands[0], results.size(), results.begin());
  for (int64_t first = 0, count = 0; first < std::ssize(results); first += count) {
    count = std::min<int64_t>(kMachineLanes, std::ssize(results) - first);
    // Two cheap instructions on single numbers cost less than gathering those.
    const auto are_single = [&](const Lane* lanes) {
      return nodes_[lanes[first].source].is_single && nodes_[lanes[first + 1].source].is_single;
    };
    if (count == 2 && formula.opcode != Opcode::Call && std::ranges::all_of(operands, are_single)) count = 1;
    std::array<uint32_t, 3> registers = {kNone, kNone, kNone};
    for (size_t i = 0; i < operands.size(); ++i) registers[i] = gathered(operands[i] + first, count);
    const uint32_t result = compute(formula, registers);
    for (uint32_t lane = 0; lane < count; ++lane) results[first + lane] = {result, nodes_[result].is_single ? 0 : lane};
  }
}

void MachineBuilder::for_each_operand(const Node& node, const auto& visit) const {
  for (const uint32_t operand : node.operands) {
    if (operand != kNone) visit(operand);
  }
  if (node.opcode != Opcode::Gather && node.opcode != Opcode::Stop) return;
  const std::span lanes =
      node.opcode == Opcode::Gather ? std::span<const Lane>(gathers_[node.index]) : transfers_[node.index].stores;
  for (const Lane& lane : lanes) visit(lane.source);
}

/// Joins each product that only one sum reads to that sum. A register that nothing needs has a count of 0.
std::vector<uint32_t> MachineBuilder::fused_use_counts() {
  using enum kernels::Opcode;
  std::vector<uint32_t> uses(nodes_.size());
  for (size_t i = nodes_.size(); i-- > 0;) {
    if (uses[i] > 0 || nodes_[i].opcode == Stop)
      for_each_operand(nodes_[i], [&](uint32_t operand) { ++uses[operand]; });
  }
  for (size_t i = 0; i < nodes_.size(); ++i) {
    Node& node = nodes_[i];
    if (uses[i] == 0 || (node.opcode != Add && node.opcode != Sub)) continue;
    const auto is_own_product = [&](uint32_t x) { return nodes_[x].opcode == Mul && uses[x] == 1; };
    // The later product is the likelier to be waited for.
    const auto [a, b, none] = node.operands;
    const uint32_t product = is_own_product(a) && (a > b || !is_own_product(b)) ? a : b;
    if (!is_own_product(product)) continue;
    uses[product] = 0;
    node.opcode = node.opcode == Add ? MulAdd : product == a ? MulSub : NegMulAdd;
    node.operands = {nodes_[product].operands[0], nodes_[product].operands[1], product == a ? b : a};
  }
  return uses;
}

Machine MachineBuilder::finish() {
  Machine machine;
  machine.type_ = type;
  machine.functions_ = std::move(functions_);
  machine.transfers_.resize(transfers_.size());
  machine.code_.reserve(nodes_.size());
  std::vector<uint32_t> uses = fused_use_counts();
  std::vector<uint32_t> offsets(nodes_.size());
  const auto size = static_cast<uint32_t>(element_size(type));
  // The register that was freed last is the likeliest to be in the cache.
  std::vector<uint32_t> free;
  const auto place = [&](uint32_t node) {
    if (free.empty()) {
      require(machine.bytes_ < int64_t{1} << 31, "the function holds too many numbers at once to be compiled");
      free.push_back(
          static_cast<uint32_t>(std::exchange(machine.bytes_, machine.bytes_ + int64_t{kMachineLanes} * size)));
    }
    offsets[node] = free.back();
    free.pop_back();
    return offsets[node];
  };
  for (uint32_t i = 0; i < nodes_.size(); ++i) {
    if (uses[i] == 0 || !is_constant(i)) continue;
    machine.constants_.resize(place(i) + kMachineLanes * size);
    for (uint32_t at = offsets[i]; const double value : constants_[nodes_[i].index])
      Scalar(value).store(type, &machine.constants_[std::exchange(at, at + size)]);
  }
  const auto offset_of = [&](uint32_t node) { return node == kNone ? 0 : offsets[node]; };
  const auto lane_offset = [&](Lane lane) { return offsets[lane.source] + lane.lane * size; };
  for (uint32_t i = 0; i < nodes_.size(); ++i) {
    const Node& node = nodes_[i];
    if (node.opcode == Opcode::Same || (uses[i] == 0 && node.opcode != Opcode::Stop)) continue;
    for_each_operand(node, [&](uint32_t operand) {
      if (--uses[operand] == 0) free.push_back(offsets[operand]);
    });
    const auto [a, b, c] = node.operands;
    machine.code_.push_back({(node.opcode == Opcode::Stop ? 0 : place(i)) | static_cast<uint32_t>(node.opcode),
                             offset_of(a), offset_of(b), node.opcode == Opcode::Call ? node.index : offset_of(c)});
    if (node.opcode == Opcode::Gather) {
      const Lanes& lanes = gathers_[node.index];
      machine.code_.push_back(
          {lane_offset(lanes[0]), lane_offset(lanes[1]), lane_offset(lanes[2]), lane_offset(lanes[3])});
    } else if (node.opcode == Opcode::Stop) {
      std::vector<Machine::Move>& moves = machine.transfers_[node.index];
      for (const Lane& lane : transfers_[node.index].stores) moves.push_back({0, lane_offset(lane), 1});
      for (const auto& [move, loaded] : transfers_[node.index].loads) {
        if (uses[loaded] > 0) moves.push_back({move.element, place(loaded), move.count});
      }
    }
  }
  return machine;
}

}  // namespace backtape::detail
