#include <backtape/autograd/ops/raw.h>
#include <backtape/nn/module.h>
#include <backtape/onnx/translate.h>

#include <deque>
#include <set>

namespace backtape::onnx {
namespace {

using detail::kNoValue, detail::Step, detail::ValueId;

/// A value, or a step, in each probe. Steps sort in an order in which they can run.
using ValueIds = std::vector<ValueId>;
using Steps = std::vector<const Step*>;

SampledShape shape_in(const std::vector<Probe>& probes, const ValueIds& ids) {
  SampledShape shape(probes[0].program().type_of(ids[0]).shape.size(), Samples(probes.size()));
  for (size_t probe = 0; probe < probes.size(); ++probe) {
    for (size_t axis = 0; axis < shape.size(); ++axis)
      shape[axis][probe] = static_cast<double>(probes[probe].program().type_of(ids[probe]).shape[axis]);
  }
  return shape;
}

/// Where each value of a probe comes from.
class Sources {
 public:
  Sources(const Probe& probe, size_t arguments)
      : program(probe.program()), steps(program.values.size()), stored(steps.size()) {
    for (const Step& step : program.steps) std::fill_n(steps.begin() + step.first_value, step.value_count, &step);
    for (ValueId value = 0; value < stored.size(); ++value) stored[value] = program.constant_of(value);
    for (size_t i = 0; const Tensor& captured : probe.traced.captured)
      stored[program.inputs[arguments + i++]] = &captured;
  }

  std::string_view primitive_of(const Step& step) const { return program.operation_of(step).primitive->kind().name; }

  /// Copies and checks leave the values as they are, and may depend on the layout.
  ValueId original(ValueId value) const {
    static const std::set<std::string_view> kIdle = {"clone", "contiguous", "detach", "check_indices"};
    while (value != kNoValue && steps[value] != nullptr && program.operation_of(*steps[value]).is_comparable &&
           kIdle.contains(primitive_of(*steps[value])))
      value = program.operands_of(*steps[value])[0];
    return value;
  }

  const detail::Program& program;
  Steps steps;
  std::vector<const Tensor*> stored;  // weights and constants
};

class Translation {
 public:
  Translation(const std::vector<Probe>& probes, Graph& graph, const Values& inputs)
      : probes_(probes), graph_(graph), sizes_(graph) {
    for (const Probe& probe : probes) sources_.emplace_back(probe, inputs.size());
    const Tensors& weights = probes[0].traced.captured;
    for (size_t i = 0; std::string & name : nn::state_names(weights)) names_[weights[i++].id()] = std::move(name);
    for (size_t i = 0; i < inputs.size(); ++i)
      define(in_each([&](size_t probe) { return sources_[probe].program.inputs[i]; }), inputs[i], nullptr);
  }

  std::vector<Operand> outputs(size_t count) {
    std::vector<ValueIds> all;
    for (size_t i = 0; i < count; ++i)
      all.push_back(in_each([&](size_t probe) { return sources_[probe].program.outputs[i].value; }));
    for (const Steps& steps : steps_to(all)) add(steps);
    std::vector<Operand> results;
    for (const ValueIds& ids : all) results.push_back(operand(ids));
    return results;
  }

 private:
  ValueIds in_each(const auto& id_in) const {
    ValueIds ids;
    for (size_t probe = 0; probe < sources_.size(); ++probe) ids.push_back(sources_[probe].original(id_in(probe)));
    return ids;
  }
  ValueIds operand_of(const Steps& steps, size_t place) const {
    return in_each([&](size_t probe) { return sources_[probe].program.operands_of(*steps[probe])[place]; });
  }

  /// Its values in each probe, or none unless it is a weight or a constant in all.
  Tensors stored(const ValueIds& ids) const {
    Tensors values;
    for (size_t probe = 0; probe < ids.size(); ++probe) {
      const Tensor* const x = ids[probe] == kNoValue ? nullptr : sources_[probe].stored[ids[probe]];
      if (x == nullptr || (probe > 0 && (x->dim() != values[0].dim() || x->dtype() != values[0].dtype()))) return {};
      values.push_back(*x);
    }
    return values;
  }
  static bool is_one_tensor(const Tensors& values) {
    return !values.empty() && std::ranges::all_of(values, [&](const Tensor& x) {
      return x.id() == values[0].id() || (x.shape() == values[0].shape() &&
                                          detail::are_identical(detail::row_major(x), detail::row_major(values[0])));
    });
  }

  /// Whether the value comes about in one probe as it does in the first.
  bool agrees(const ValueIds& ids, size_t probe, const Steps& steps) const {
    const Step* const first = steps[0];
    const Step* const own = steps[probe];
    if (first == nullptr || own == nullptr) return false;
    const auto outline = [&](const Sources& in, const Step& step, ValueId value) {
      const detail::ValueType& type = in.program.type_of(value);
      return std::tuple(in.primitive_of(step), in.program.operation_of(step).attributes.size(), step.operand_count,
                        step.value_count, value - step.first_value, type.dtype, type.shape.size());
    };
    return outline(sources_[0], *first, ids[0]) == outline(sources_[probe], *own, ids[probe]);
  }

  /// Those that the values need.
  std::set<Steps> steps_to(std::vector<ValueIds> waiting) const {
    std::set<Steps> needed;
    // Each value comes with the step that reads it, to blame if nothing else can be.
    std::vector<Steps> readers(waiting.size(), Steps(probes_.size()));
    while (!waiting.empty()) {
      const auto [ids, reader] = std::pair(waiting.back(), readers.back());
      waiting.pop_back(), readers.pop_back();
      const Tensors values = stored(ids);
      if (std::ranges::count(ids, kNoValue) == std::ssize(ids) || operands_.contains(ids) || is_one_tensor(values))
        continue;
      Steps steps;
      for (size_t probe = 0; probe < ids.size(); ++probe)
        steps.push_back(ids[probe] == kNoValue ? nullptr : sources_[probe].steps[ids[probe]]);
      size_t odd = ids.size();
      while (odd > 0 && agrees(ids, odd - 1, steps)) --odd;
      if (odd > 0 && values.empty()) {
        const auto blamed = [&, &reader = reader](size_t probe) {
          return steps[probe] != nullptr ? steps[probe] : reader[probe];
        };
        refuse_difference(probes_[0], blamed(0), probes_[odd - 1], blamed(odd - 1));
      }
      if (odd > 0 || !needed.insert(steps).second) continue;
      for (size_t place = 0; place < steps[0]->operand_count; ++place)
        waiting.push_back(operand_of(steps, place)), readers.push_back(steps);
    }
    return needed;
  }

  const Operand& define(const ValueIds& ids, const Value& value, const Call* source) {
    const Operand& defined = operands_[ids] = {value, shape_in(probes_, ids), source};
    sizes_.note(value, defined.shape);
    return defined;
  }

  Operand operand(const ValueIds& ids) {
    if (ids[0] == kNoValue) return {};
    if (const auto known = operands_.find(ids); known != operands_.end()) return known->second;
    const Tensors values = stored(ids);
    if (values.empty()) refuse("its gradient");  // it reads a residual
    return define(ids,
                  is_one_tensor(values) ? graph_.constant(values[0], names_[values[0].id()]) : sizes_.pattern(values),
                  nullptr);
  }

  void add(const Steps& steps) {
    const Step& step = *steps[0];
    const detail::StepScope scope(step);
    const detail::Program& program = sources_[0].program;
    const auto result = [&](ValueId place) {
      ValueIds ids;
      for (const Step* own : steps) ids.push_back(own->first_value + place);
      return ids;
    };
    Call& call = calls_.emplace_back(Call{sources_[0].primitive_of(step), sizes_});
    // A user's op may bear the name of one of ours.
    const Rule* const rule = program.operation_of(step).is_comparable ? rule_for(call.primitive) : nullptr;
    if (rule == nullptr) refuse(call.primitive == step.name ? "it" : fmt::format("its step {}", call.primitive));
    for (size_t place = 0; place < step.operand_count; ++place)
      call.inputs.push_back(operand(operand_of(steps, place)));
    call.attributes.assign(program.operation_of(step).attributes.size(), Samples(steps.size()));
    for (size_t probe = 0; probe < steps.size(); ++probe) {
      for (size_t i = 0; const double attribute : sources_[probe].program.operation_of(*steps[probe]).attributes)
        call.attributes[i++][probe] = attribute;
    }
    call.shape = shape_in(probes_, result(0));
    call.type = program.type_of(step.first_value).dtype;
    call.results = (*rule)(call);
    const size_t count = program.operation_of(step).primitive->result_count(step.value_count);
    for (ValueId place = 0; place < count; ++place)
      define(result(place), cast(call.results[place], program.type_of(step.first_value + place).dtype), &call);
  }

  const std::vector<Probe>& probes_;
  Graph& graph_;
  Sizes sizes_;
  std::vector<Sources> sources_;
  std::map<const void*, std::string> names_;
  std::map<ValueIds, Operand> operands_;
  std::deque<Call> calls_;
};

}  // namespace

std::vector<Operand> translate(const std::vector<Probe>& probes, Graph& graph, const Values& inputs,
                               std::size_t count) {
  return Translation(probes, graph, inputs).outputs(count);
}

}  // namespace backtape::onnx
