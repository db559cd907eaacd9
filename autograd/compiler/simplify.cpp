// Each pass goes over the steps once.

#include <backtape/autograd/compiler/index_table.h>
#include <backtape/autograd/compiler/program.h>

#include <algorithm>
#include <numeric>
#include <unordered_map>

namespace backtape::detail {
namespace {

/// Keeps the steps for which `stays(step)` holds, asking in order.
void filter_steps(Program& program, const auto& stays) {
  size_t kept = 0;
  const size_t first_backward = program.backward ? program.backward->first_step : 0;
  for (size_t i = 0; i <= program.steps.size(); ++i) {
    if (program.backward && i == first_backward) program.backward->first_step = kept;
    if (i < program.steps.size() && stays(i)) program.steps[kept++] = program.steps[i];
  }
  program.steps.resize(kept);
}

/// Whether a step gives its one operand again.
bool is_idle(const Program& program, const Step& step, const std::vector<bool>& is_input) {
  if (step.operand_count != 1 || step.value_count != 1) return false;
  const ValueId operand = program.operands_of(step)[0];
  if (program.values[operand].type != program.values[step.first_value].type) return false;
  const Operation& operation = program.operation_of(step);
  const std::string_view name = operation.primitive->kind().name;
  if (operation.category == Category::Rearrangement) return name == "reshape" || name == "expand";
  const std::optional<Formula> formula = program.formula_of(step);
  if (!formula || formula->opcode != kernels::Opcode::Same || name == "contiguous") return false;
  // A copy of an input shields backward from changes to that.
  return name != "clone" || !program.backward || !is_input[operand];
}

void merge_common_steps(Program& program) {
  std::vector<ValueId> replacement(program.values.size());
  std::iota(replacement.begin(), replacement.end(), 0);
  const auto replace = [&](ValueId& value) { value = value == kNoValue ? value : replacement[value]; };
  std::vector<bool> is_input(program.values.size());
  for (const ValueId input : program.inputs) {
    if (input != kNoValue) is_input[input] = true;
  }
  IndexTable distinct;
  size_t kept = 0;
  filter_steps(program, [&](size_t index) {
    const Step& step = program.steps[index];
    std::uint64_t hash = mixed(0, step.operation);
    for (ValueId& operand : std::span(program.operands).subspan(step.first_operand, step.operand_count)) {
      replace(operand);
      hash = mixed(hash, operand);
    }
    if (is_idle(program, step, is_input)) return replacement[step.first_value] = program.operands_of(step)[0], false;
    const std::uint32_t first = distinct.find_or_add(hash, kept, [&](std::uint32_t earlier) {
      const Step& other = program.steps[earlier];
      return other.operation == step.operation &&
             std::ranges::equal(program.operands_of(other), program.operands_of(step));
    });
    if (first == kept) return ++kept, true;
    for (std::uint32_t i = 0; i < step.value_count; ++i)
      replacement[step.first_value + i] = program.steps[first].first_value + i;
    return false;
  });
  for (Program::Output& output : program.outputs) replace(output.value);
}

void remove_dead_steps(Program& program) {
  std::vector<bool> is_needed(program.values.size());
  const auto need = [&](ValueId value) {
    if (value != kNoValue) is_needed[value] = true;
  };
  for (const Program::Output& output : program.outputs) need(output.value);
  std::vector<bool> is_live(program.steps.size());
  for (size_t i = program.steps.size(); i-- > 0;) {
    const Step& step = program.steps[i];
    bool live = program.operation_of(step).category == Category::Effect;
    for (std::uint32_t value = 0; value < step.value_count; ++value) live |= is_needed[step.first_value + value];
    if (live) std::ranges::for_each(program.operands_of(step), need);
    is_live[i] = live;
  }
  filter_steps(program, [&](size_t i) { return is_live[i]; });
}

/// Whether it is element-wise, too large for the registers, and costs less than reading its result would.
bool is_cheap(const Program& program, const Step& step) {
  constexpr int64_t kMostCyclesPer8 = 4;
  if (step.value_count != 1 || program.type_of(step.first_value).numel <= kMostUnrolled) return false;
  const std::optional<Formula> formula = program.formula_of(step);
  return formula && formula->map.cycles_per_8 <= kMostCyclesPer8;
}

/// Appends a step again, on `operand_for(each operand)`, and returns its new value.
ValueId append_copy(Program& program, Step step, const auto& operand_for) {
  const std::uint32_t first = std::exchange(step.first_operand, program.operands.size());
  for (std::uint32_t i = 0; i < step.operand_count; ++i)
    program.operands.push_back(operand_for(program.operands[first + i]));
  program.values.push_back(program.values[step.first_value]);
  step.first_value = static_cast<ValueId>(program.values.size() - 1);
  program.steps.push_back(step);
  return step.first_value;
}

/// A large table of small operands, such as an outer product, is computed again inside each pass that reads it.
void repeat_tables(Program& program) {
  constexpr int64_t kBeyondCache = int64_t{1} << 17;
  const auto is_table = [&](const Step& step) {
    const auto is_small = [&](ValueId operand) {
      return 16 * program.type_of(operand).numel <= program.type_of(step.first_value).numel;
    };
    return is_cheap(program, step) && program.type_of(step.first_value).numel >= kBeyondCache &&
           std::ranges::all_of(program.operands_of(step), is_small);
  };
  if (std::ranges::none_of(program.steps, is_table)) return;
  std::unordered_map<ValueId, Step> tables;
  program.rewrite_steps([&](const Step& step) {
    const bool can_fuse = program.formula_of(step) || program.operation_of(step).primitive->summation();
    for (size_t at = step.first_operand; can_fuse && at < step.first_operand + step.operand_count; ++at) {
      const auto table = tables.find(program.operands[at]);
      if (table == tables.end()) continue;
      const ValueId copy = append_copy(program, table->second, std::identity());
      std::ranges::replace(std::span(program.operands).subspan(step.first_operand, step.operand_count), table->first,
                           copy);
    }
    if (is_table(step)) tables[step.first_value] = step;
    program.steps.push_back(step);
  });
}

/// Backward computes element-wise values again, inside its own fused loops, if it then keeps no more tensors.
class Rematerializer {
 public:
  Rematerializer(Program& program, size_t first_backward, std::span<const size_t> changed)
      : program_(program),
        first_backward_(first_backward),
        is_at_hand_(program.values.size()),
        source_(program.values.size(), kNone) {
    for (const ValueId input : program.inputs) note_at_hand(input);
    for (const size_t input : changed) is_at_hand_[program.inputs[input]] = false;
    for (const Step& step : std::span(program.steps).subspan(first_backward)) {
      for (const ValueId operand : program.operands_of(step)) note_at_hand(operand);
    }
    for (std::uint32_t i = 0; i < first_backward; ++i) {
      const Step& step = program.steps[i];
      if (!is_worth_repeating(step)) continue;
      is_at_hand_[step.first_value] = true;
      source_[step.first_value] = i;
    }
  }

  void run() {
    const std::vector<Step> backward(program_.steps.begin() + static_cast<std::ptrdiff_t>(first_backward_),
                                     program_.steps.end());
    program_.steps.resize(first_backward_);
    repeated_.assign(source_.size(), kNoValue);
    for (const Step& step : backward) {
      for (size_t at = step.first_operand; at < step.first_operand + step.operand_count; ++at) {
        const ValueId operand = program_.operands[at];
        if (is_pending(operand)) repeat(operand);
        program_.operands[at] = latest(operand);
      }
      program_.steps.push_back(step);
    }
  }

 private:
  static constexpr std::uint32_t kNone = Program::kNone;

  void note_at_hand(ValueId value) {
    if (value != kNoValue) is_at_hand_[value] = true;
  }
  bool is_pending(ValueId value) const {
    return value != kNoValue && source_[value] != kNone && repeated_[value] == kNoValue;
  }
  ValueId latest(ValueId value) const {
    return value != kNoValue && source_[value] != kNone ? repeated_[value] : value;
  }

  bool is_worth_repeating(const Step& step) const {
    return is_cheap(program_, step) && std::ranges::all_of(program_.operands_of(step), [&](ValueId operand) {
             return is_at_hand_[operand] || program_.constant_of(operand) != nullptr ||
                    program_.type_of(operand).numel < program_.type_of(step.first_value).numel;
           });
  }

  /// Adds the steps for a value, those of its operands first. A long chain would overflow the stack.
  void repeat(ValueId wanted) {
    for (std::vector<ValueId> stack = {wanted}; !stack.empty();) {
      const ValueId value = stack.back();
      const Step step = program_.steps[source_[value]];
      const auto operands = program_.operands_of(step);
      const auto missing = std::ranges::find_if(operands, [&](ValueId operand) { return is_pending(operand); });
      if (missing != operands.end()) {
        stack.push_back(*missing);
        continue;
      }
      repeated_[value] = append_copy(program_, step, [&](ValueId operand) { return latest(operand); });
      stack.pop_back();
    }
  }

  Program& program_;
  size_t first_backward_;
  std::vector<bool> is_at_hand_;       // backward has it without keeping one more tensor
  std::vector<std::uint32_t> source_;  // the step to repeat for a value
  std::vector<ValueId> repeated_;
};

}  // namespace

Program simplified(Program program, std::span<const size_t> changed) {
  merge_common_steps(program);
  factor_sums(program);
  remove_dead_steps(program);
  const size_t count = program.steps.size();
  if (program.backward) Rematerializer(program, program.backward->first_step, changed).run();
  repeat_tables(program);
  if (program.steps.size() > count) remove_dead_steps(program);
  return program;
}

}  // namespace backtape::detail
