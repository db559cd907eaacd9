#pragma once

#include <backtape/autograd/compiler/index_table.h>
#include <backtape/autograd/compiler/program.h>
#include <backtape/autograd/storage.h>

#include <algorithm>

namespace backtape::detail {

/// Adds to a program, and keeps each type, constant and operation once.
class ProgramWriter {
 public:
  explicit ProgramWriter(Program& program) : program_(program) {}

  ValueId add_value(const Tensor& sample) {
    require(program_.values.size() < kMostValues, "the function is too long to compile; compile the body of its loop");
    program_.values.push_back({sample.defined() ? type_of(sample) : Program::kNone});
    return static_cast<ValueId>(program_.values.size() - 1);
  }

  ValueId add_constant(const Tensor& x) {
    const Tensor plain = x.is_contiguous() ? x : snapshot(x);
    const size_t bytes = plain.numel() == 0 ? 0 : extent(plain.shape(), plain.strides()) * element_size(plain.dtype());
    const size_t fresh = program_.values.size();
    const ValueId value =
        constants_.find_or_add(mixed(std::hash<std::string_view>()({data<char>(plain), bytes}), type_of(x)), fresh,
                               [&](ValueId other) { return are_identical(*program_.constant_of(other), plain); });
    if (value == fresh) set_constant(add_value(x), x.is_contiguous() ? snapshot(x) : plain);
    return value;
  }

  void set_constant(ValueId value, Tensor copy) {
    program_.values[value].constant = static_cast<std::uint32_t>(program_.constants.size());
    program_.constants.push_back(std::move(copy));
  }

  /// Its values are the next to be added.
  void add_step(std::uint32_t operation, std::span<const ValueId> operands, size_t value_count, Location caller) {
    const OpScope* const scope = context.op;
    program_.steps.push_back(
        {.operation = operation,
         .first_operand = static_cast<std::uint32_t>(program_.operands.size()),
         .operand_count = static_cast<std::uint32_t>(operands.size()),
         .first_value = static_cast<ValueId>(program_.values.size()),
         .value_count = static_cast<std::uint32_t>(value_count),
         .is_recorded = is_grad_enabled(),
         .stops_tangents = context.paused != nullptr,
         .is_in_backward = scope != nullptr && scope->backward,
         .name = scope != nullptr ? scope->name : program_.operations[operation].primitive->kind().name,
         .where = scope != nullptr ? scope->where : caller});
    program_.operands.insert(program_.operands.end(), operands.begin(), operands.end());
  }

  std::uint32_t add_operation(const Primitive& op) {
    attributes_.clear();
    const auto fresh = static_cast<std::uint32_t>(program_.operations.size());
    const bool is_comparable = op.append_attributes(attributes_);
    if (is_comparable) {
      std::uint64_t hash = mixed(0, reinterpret_cast<std::uintptr_t>(op.kind().name));
      for (const double attribute : attributes_) hash = mixed(hash, std::bit_cast<std::uint64_t>(attribute));
      const std::uint32_t found = operations_.find_or_add(hash, fresh, [&](std::uint32_t index) {
        const Operation& other = program_.operations[index];
        const Primitive& known = *other.primitive;
        return known.kind().name == op.kind().name && typeid(known) == typeid(op) &&
               std::ranges::equal(std::as_bytes(std::span(other.attributes)), std::as_bytes(std::span(attributes_)));
      });
      if (found != fresh) return found;
    }
    program_.operations.push_back({op.copy(), op.category(), {attributes_.begin(), attributes_.end()}, is_comparable});
    return fresh;
  }

 private:
  static constexpr size_t kMostValues = size_t{1} << 26;

  std::uint32_t type_of(const Tensor& x) {
    std::uint64_t hash = mixed(0, 1 + static_cast<int>(x.dtype()));
    for (const int64_t size : x.shape()) hash = mixed(hash, size);
    const std::uint32_t type = types_.find_or_add(hash, program_.types.size(), [&](std::uint32_t other) {
      return program_.types[other].dtype == x.dtype() && program_.types[other].shape == x.shape();
    });
    if (type == program_.types.size()) program_.types.push_back({x.dtype(), x.shape(), x.numel()});
    return type;
  }

  Program& program_;
  IndexTable types_;
  IndexTable constants_;
  IndexTable operations_;
  Attributes attributes_;
};

}  // namespace backtape::detail
