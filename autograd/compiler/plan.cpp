#include <backtape/autograd/compiler/plan.h>
#include <backtape/autograd/compiler/unroll.h>
#include <backtape/autograd/ops/raw.h>

#include <list>
#include <numeric>
#include <unordered_map>

namespace backtape::detail {
namespace {
constexpr std::uint32_t kNone = Program::kNone;

void require_type(const Tensor& result, const ValueType& traced) {
  require(result.shape() == traced.shape && result.dtype() == traced.dtype,
          "it was compiled with a result of {} {}, which must not depend on values", traced.dtype, traced.shape);
}

}  // namespace

/// Takes the steps in order. An element-wise one waits in a group of its shape until something else needs its result.
class Planner {
 public:
  Planner(const Program& program, Plan& plan, std::vector<std::string>* notes)
      : program_(program),
        plan_(plan),
        notes_(notes),
        machine_(machine_type_for(program)),
        unroller_(program, machine_, [this](ValueId value) { return load(value); }),
        uses_left_(program.use_counts()),
        slot_of_(program.values.size(), kNone),
        group_of_(program.values.size()) {}

  void run() {
    const Program::Backward end = {program_.steps.size(), program_.inputs.size(), program_.outputs.size()};
    add_pass({}, program_.backward.value_or(end));
    if (program_.backward) add_pass(*program_.backward, end);
    plan_.machine_ = machine_.finish();
    find_last_reads();
  }

 private:
  using Slot = Plan::Slot;

  Plan::Pass& pass() { return plan_.passes_.back(); }
  void note(const Step& step, std::string_view text) {
    if (notes_ != nullptr) (*notes_)[&step - program_.steps.data()] = text;
  }

  void add_pass(Program::Backward begin, Program::Backward end) {
    plan_.passes_.emplace_back();
    for (size_t i = begin.first_input; i < end.first_input; ++i) pass().inputs.push_back(new_slot(program_.inputs[i]));
    for (size_t i = begin.first_step; i < end.first_step; ++i) add_step(program_.steps[i]);
    while (!groups_.empty()) close(groups_.front());
    for (size_t i = begin.first_output; i < end.first_output; ++i) {
      const Slot slot = slot_for(program_.outputs[i].value);
      pass().outputs.push_back({{slot}, program_.outputs[i].is_contiguous});
    }
  }

  void add_step(const Step& step) {
    const auto operands = program_.operands_of(step);
    FusionGroup* const of_first = operands[0] == kNoValue ? nullptr : group_of_[operands[0]];
    if (of_first != nullptr && !of_first->is_full() && FusionGroup::is_sum(program_, step) &&
        is_inside(*of_first, operands[0])) {
      join(*of_first, step);
    } else if (unroller_.unroll(step)) {
      note(step, "registers");
      for (const ValueId operand : operands) count_use(operand);
    } else if (FusionGroup::is_elementwise(program_, step)) {
      join(group_for(step), step);
    } else {
      apply(step);
      for (const ValueId operand : operands) count_use(operand);
    }
  }

  void count_use(ValueId value) {
    if (value != kNoValue && --uses_left_[value] == 0 && group_of_[value] != nullptr) --group_of_[value]->open_values;
  }

  /// A group's sums are complete only once it has run.
  bool is_inside(const FusionGroup& group, ValueId value) const {
    return group_of_[value] == &group && program_.type_of(value).shape == group.shape;
  }

  FusionGroup& group_for(const Step& step) {
    const Shape& shape = program_.type_of(step.first_value).shape;
    for (const ValueId operand : program_.operands_of(step)) {
      FusionGroup* const group = group_of_[operand];
      if (group != nullptr && (group->shape != shape || !is_inside(*group, operand))) close(*group);
    }
    const auto found = std::ranges::find(groups_, shape, &FusionGroup::shape);
    if (found != groups_.end() && !found->is_full()) return *found;
    // A group that waits keeps its inputs alive.
    constexpr size_t kMostGroups = 4;
    if (found != groups_.end() || groups_.size() == kMostGroups)
      close(found != groups_.end() ? *found : groups_.front());
    return groups_.emplace_back(FusionGroup{shape});
  }

  void join(FusionGroup& group, const Step& step) {
    for (const ValueId operand : program_.operands_of(step)) {
      if (group_of_[operand] != &group && std::ranges::count(group.inputs, operand) == 0)
        group.inputs.push_back(operand);
      count_use(operand);
    }
    group.steps.push_back(&step);
    group_of_[step.first_value] = &group;
    ++group.open_values;
  }

  void close(FusionGroup& open) {
    const auto place = std::ranges::find_if(groups_, [&](const FusionGroup& one) { return &one == &open; });
    const FusionGroup group = std::move(*place);
    groups_.erase(place);
    for (const Step* step : group.steps) group_of_[step->first_value] = nullptr;
    const auto is_whole = [&](ValueId input) { return program_.type_of(input).shape == group.shape; };
    if (group.steps.size() == 1 && std::ranges::any_of(group.inputs, is_whole)) return apply(*group.steps[0]);
    ++fusions_;
    for (const Step* step : group.steps) note(*step, notes_ != nullptr ? fmt::format("fused pass {}", fusions_) : "");
    auto fusion = std::make_unique<const Fusion>(program_, group, [&](ValueId value) { return uses_left_[value] > 0; });
    const std::span<const ValueId> results = fusion->results;
    add_task(std::move(fusion), group.inputs, results);
  }

  void apply(const Step& step) {
    pool::Vector<ValueId> values(step.value_count);
    std::iota(values.begin(), values.end(), step.first_value);
    add_task(Plan::Apply{program_.operation_of(step).primitive.get(), step}, program_.operands_of(step), values);
  }

  std::uint32_t load(ValueId value) {
    slot_for(value);  // which may add stops of its own
    const std::uint32_t transfer = machine_.add_load();
    add_task(Plan::Transfer{transfer, false}, {&value, 1}, {});
    return transfer;
  }

  void add_task(auto work, std::span<const ValueId> reads, std::span<const ValueId> writes) {
    pool::Vector<Plan::Read> slots;
    for (const ValueId value : reads) slots.push_back({slot_for(value)});  // which may add earlier tasks
    pass().reads.insert(pass().reads.end(), slots.begin(), slots.end());
    for (const ValueId value : writes) pass().writes.push_back(new_slot(value));
    pass().tasks.push_back({std::move(work), static_cast<std::uint32_t>(reads.size()),
                            static_cast<std::uint32_t>(writes.size()),
                            writes.empty() ? kNone : program_.values[writes[0]].type});
  }

  Slot new_slot(ValueId value) {
    return value == kNoValue ? kNone : slot_of_[value] = static_cast<Slot>(plan_.slot_count_++);
  }

  /// Adds what it takes to have the value as a tensor.
  Slot slot_for(ValueId value) {
    if (value == kNoValue) return kNone;
    if (const Tensor* const constant = program_.constant_of(value)) {
      // Each pass has its own, so that none is saved.
      if (slot_of_[value] == kNone || constant_pass_[value] != plan_.passes_.size())
        pass().constants.emplace_back(new_slot(value), *constant);
      constant_pass_[value] = plan_.passes_.size();
    } else if (group_of_[value] != nullptr) {
      close(*group_of_[value]);
    } else if (slot_of_[value] == kNone) {
      add_task(Plan::Transfer{machine_.add_store(unroller_.lanes_of(value)), true}, {}, {&value, 1});
    }
    return slot_of_[value];
  }

  void find_last_reads() {
    std::vector<bool> is_read_later(plan_.slot_count_);
    const auto visit = [&](Plan::Read& read) {
      if (read.slot == kNone) return;
      read.is_last = !is_read_later[read.slot];
      is_read_later[read.slot] = true;
    };
    for (size_t i = plan_.passes_.size(); i-- > 0;) {
      Plan::Pass& one = plan_.passes_[i];
      for (size_t at = one.outputs.size(); at-- > 0;) visit(one.outputs[at].first);
      for (size_t at = one.reads.size(); at-- > 0;) visit(one.reads[at]);
      // A slot is written once, and not at all if nothing reads it.
      for (std::vector<Slot>* const written : {&one.writes, &one.inputs}) {
        for (Slot& slot : *written) {
          if (slot != kNone && is_read_later[slot]) {
            is_read_later[slot] = false;
          } else {
            slot = kNone;
          }
        }
      }
      for (const auto& [slot, constant] : one.constants) is_read_later[slot] = false;
      for (Slot slot = 0; i > 0 && slot < is_read_later.size(); ++slot) {
        if (is_read_later[slot]) plan_.residuals_.push_back(slot);
      }
    }
  }

  const Program& program_;
  Plan& plan_;
  std::vector<std::string>* notes_;
  MachineBuilder machine_;
  Unroller unroller_;
  std::vector<std::uint32_t> uses_left_;
  std::vector<Slot> slot_of_;
  std::unordered_map<ValueId, size_t> constant_pass_;
  std::vector<FusionGroup*> group_of_;
  std::list<FusionGroup> groups_;
  int fusions_ = 0;
};

Plan::Plan(const Program& program, std::vector<std::string>* notes)
    : operations_(program.operations), types_(program.types) {
  const Unrecorded unrecorded;
  if (notes != nullptr) notes->resize(program.steps.size());
  Planner(program, *this, notes).run();
}

Values Plan::run(const Pass& pass, Inputs inputs, Values& slots, Machine::State& state) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (pass.inputs[i] != kNone) slots[pass.inputs[i]] = *inputs[i];
  }
  for (const auto& [slot, constant] : pass.constants) slots[slot] = constant;
  const auto take = [&](Read read) {
    return read.slot == kNone ? Tensor() : read.is_last ? std::move(slots[read.slot]) : slots[read.slot];
  };

  Values operands;
  pool::Vector<const Tensor*> addresses;
  const Read* read = pass.reads.data();
  const Slot* write = pass.writes.data();
  for (const Task& task : pass.tasks) {
    for (std::uint32_t i = 0; i < task.reads; ++i) operands.push_back(take(*read++));
    Values values;
    if (const auto* const apply = std::get_if<Apply>(&task.work)) {
      const StepScope scope(apply->step);
      addresses.clear();
      for (const Tensor& operand : operands) addresses.push_back(&operand);
      values = apply->primitive->run(addresses);
      if (!values.empty()) require_type(values[0], types_[task.type]);
    } else if (const auto* const transfer = std::get_if<Transfer>(&task.work)) {
      if (transfer->is_store) values.push_back(allocate(types_[task.type].shape, types_[task.type].dtype));
      transfer->is_store ? machine_.store(state, transfer->number, values[0])
                         : machine_.load(state, transfer->number, operands[0]);
    } else {
      values = std::get<std::unique_ptr<const Fusion>>(task.work)->run(operands);
    }
    operands.clear();
    for (std::uint32_t i = 0; i < task.writes; ++i, ++write) {
      if (*write != kNone) slots[*write] = std::move(values[i]);
    }
  }
  for (const auto& [output, is_contiguous] : pass.outputs) operands.push_back(take(output));
  return operands;
}

Values Plan::forward(Inputs inputs, Residuals* residuals) const {
  Values slots(slot_count_);
  Machine::State state = machine_.start();
  Values outputs = run(passes_[0], inputs, slots, state);
  for (size_t i = 0; i < outputs.size(); ++i) {
    Tensor& output = outputs[i];
    const auto [read, is_contiguous] = passes_[0].outputs[i];
    // Backward may read it too, as it does an eager op's result.
    const bool is_residual = !read.is_last && slots[read.slot].defined() && output.impl().references == 2;
    if (is_residual) slots[read.slot] = Tensor();
    const bool is_own = is_sole_owner(output) && is_dense(output);
    if (is_residual) slots[read.slot] = output;
    output = is_contiguous && !output.is_contiguous() ? row_major_copy(output)
             : !is_own                                ? copy_of(output)
             : output.impl().base                     ? alias(output)
                                                      : output;
  }
  if (!has_backward()) return outputs;
  residuals->tensors.reserve(residuals_.size());
  for (const Slot slot : residuals_) residuals->tensors.push_back(slots[slot].defined() ? Saved(slots[slot]) : Saved());
  if (state.registers.defined()) residuals->registers = Saved(state.registers);
  residuals->next = state.next;
  return outputs;
}

Values Plan::backward(const Residuals& residuals, Inputs upstream) const {
  const Unrecorded unrecorded;
  Values slots(slot_count_);
  for (size_t i = 0; i < residuals_.size(); ++i) slots[residuals_[i]] = *residuals.tensors[i];
  Machine::State state = {*residuals.registers, residuals.next};
  if (state.registers.defined()) state.registers = copy_of(state.registers);  // there may be another backward pass
  return run(passes_[1], upstream, slots, state);
}

}  // namespace backtape::detail
