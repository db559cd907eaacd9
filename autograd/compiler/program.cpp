#include <backtape/autograd/compiler/program.h>
#include <backtape/autograd/ops/raw.h>

#include <fmt/ranges.h>

#include <cmath>
#include <cstring>

namespace backtape::detail {
namespace {

std::string name_of(const Program& program, ValueId value) {
  if (!program.is_defined(value)) return "none";
  const Tensor* const constant = program.constant_of(value);
  if (constant == nullptr) return fmt::format("%{}", value);
  const Unrecorded unrecorded;
  return constant->dim() == 0 ? fmt::format("{:g}", constant->item()) : fmt::format("constant{}", constant->shape());
}

std::string declaration_of(const Program& program, ValueId value) {
  if (!program.is_defined(value)) return "none";
  return fmt::format("%{}: {}{}", value, program.type_of(value).dtype, program.type_of(value).shape);
}

std::string line_of(const Program& program, const Step& step) {
  std::vector<std::string> values;
  for (ValueId value = step.first_value; value < step.first_value + step.value_count; ++value) {
    if (program.is_defined(value)) values.push_back(declaration_of(program, value));
  }
  std::vector<std::string> operands;
  for (const ValueId operand : program.operands_of(step)) operands.push_back(name_of(program, operand));
  const Operation& operation = program.operation_of(step);
  std::vector<double> attributes;
  std::ranges::copy_if(operation.attributes, std::back_inserter(attributes), [](double x) { return std::isfinite(x); });
  const bool says_something = std::ranges::any_of(attributes, [](double x) { return x != 0; });
  return fmt::format("{} = {}{}({})", fmt::join(values, ", "), operation.primitive->kind().name,
                     says_something ? fmt::format("<{}>", fmt::join(attributes, ", ")) : "", fmt::join(operands, ", "));
}

bool are_same_values(const Program& a, ValueId in_a, const Program& b, ValueId in_b) {
  if (in_a != in_b || in_a == kNoValue) return in_a == in_b;
  const auto [first, second] = std::pair(a.constant_of(in_a), b.constant_of(in_b));
  return first == nullptr || second == nullptr ? first == second : are_identical(*first, *second);
}

bool are_same_steps(const Program& a, const Step& in_a, const Program& b, const Step& in_b) {
  const auto [first, second] = std::tie(a.operation_of(in_a), b.operation_of(in_b));
  const auto same_value = [&](ValueId x, ValueId y) { return are_same_values(a, x, b, y); };
  return std::string_view(first.primitive->kind().name) == second.primitive->kind().name &&
         std::ranges::equal(std::as_bytes(std::span(first.attributes)), std::as_bytes(std::span(second.attributes))) &&
         std::ranges::equal(a.operands_of(in_a), b.operands_of(in_b), same_value) &&
         in_a.is_recorded == in_b.is_recorded && in_a.stops_tangents == in_b.stops_tangents;
}

}  // namespace

std::optional<Formula> Program::formula_of(const Step& step) const {
  if (step.value_count != 1 || step.operand_count == 0 || operands_of(step).back() == kNoValue) return std::nullopt;
  return operation_of(step).primitive->formula(type_of(operands_of(step).back()).dtype);
}

void Program::rewrite_steps(const std::function<void(const Step&)>& rewrite) {
  const std::vector<Step> old = std::exchange(steps, {});
  const size_t forward = backward ? backward->first_step : old.size();
  std::ranges::for_each(std::span(old).first(forward), std::cref(rewrite));
  if (backward) backward->first_step = steps.size();
  std::ranges::for_each(std::span(old).subspan(forward), std::cref(rewrite));
}

std::vector<std::uint32_t> Program::use_counts() const {
  std::vector<std::uint32_t> counts(values.size());
  for (const Step& step : steps) {
    for (const ValueId operand : operands_of(step)) {
      if (operand != kNoValue) ++counts[operand];
    }
  }
  for (const Output& output : outputs) {
    if (output.value != kNoValue) ++counts[output.value];
  }
  return counts;
}

Tensor snapshot(const Tensor& x) {
  if (x.is_contiguous()) return row_major_copy(x);
  const Tensor distinct = row_major_copy(compact(x));
  return alias(distinct, x.shape(), broadcast_strides(distinct.shape(), distinct.strides(), x.shape()));
}

bool are_identical(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() && a.strides() == b.strides() &&
         (a.numel() == 0 ||
          std::memcmp(data(a), data(b), extent(a.shape(), a.strides()) * element_size(a.dtype())) == 0);
}

Tensors interpret(const Program& program, const Tensors& inputs) {
  Tensors values(program.values.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (program.inputs[i] != kNoValue) values[program.inputs[i]] = inputs[i];
  }
  std::vector<std::uint32_t> uses_left = program.use_counts();
  const auto use = [&](ValueId value) {
    if (value == kNoValue) return Tensor();
    // A trace takes only what is made inside it for a constant.
    if (const Tensor* const constant = program.constant_of(value); constant != nullptr && !values[value].defined()) {
      values[value] = snapshot(*constant);
    }
    return --uses_left[value] == 0 ? std::move(values[value]) : values[value];
  };
  for (const Step& step : program.steps) {
    Values operands;
    operands.reserve(step.operand_count);
    for (const ValueId operand : program.operands_of(step)) operands.push_back(use(operand));
    const StepScope scope(step);
    const Override recording(context.grad_enabled, is_grad_enabled() && step.is_recorded);
    const Override pausing(context.paused, step.stops_tangents ? context.transform : context.paused);
    std::ranges::move(program.operation_of(step).primitive->dispatch(addresses_of(operands)),
                      values.begin() + step.first_value);
  }
  Tensors outputs;
  for (const Program::Output& output : program.outputs) outputs.push_back(use(output.value));
  return outputs;
}

std::optional<std::string> first_difference(const Program& a, const Program& b) {
  for (size_t i = 0; i < std::min(a.steps.size(), b.steps.size()); ++i) {
    if (are_same_steps(a, a.steps[i], b, b.steps[i])) continue;
    return fmt::format("{} at {} gave `{}`, and now `{}`", b.steps[i].name, backtape::to_string(b.steps[i].where),
                       line_of(a, a.steps[i]), line_of(b, b.steps[i]));
  }
  if (a.steps.size() != b.steps.size())
    return fmt::format("it had {} steps, and now {}", a.steps.size(), b.steps.size());
  const auto same_output = [&](Program::Output x, Program::Output y) {
    return are_same_values(a, x.value, b, y.value);
  };
  const auto same_type = [](const ValueType& x, const ValueType& y) {
    return x.dtype == y.dtype && x.shape == y.shape;
  };
  if (a.inputs != b.inputs || !std::ranges::equal(a.outputs, b.outputs, same_output) ||
      !std::ranges::equal(a.types, b.types, same_type)) {
    return "its inputs or outputs differ";
  }
  return std::nullopt;
}

std::string listing_of(const Program& program, std::span<const std::string> notes) {
  std::string text;
  const auto add_pass = [&](const char* name, Program::Backward begin, Program::Backward end) {
    std::vector<std::string> words;
    for (size_t i = begin.first_input; i < end.first_input; ++i)
      words.push_back(declaration_of(program, program.inputs[i]));
    text += fmt::format("{}({})\n", name, fmt::join(words, ", "));
    for (size_t i = begin.first_step; i < end.first_step; ++i) {
      text += fmt::format("  {}{}{}\n", line_of(program, program.steps[i]), notes[i].empty() ? "" : "  // ", notes[i]);
    }
    words.clear();
    for (size_t i = begin.first_output; i < end.first_output; ++i)
      words.push_back(name_of(program, program.outputs[i].value));
    text += fmt::format("  return {}\n", fmt::join(words, ", "));
  };
  const Program::Backward end = {program.steps.size(), program.inputs.size(), program.outputs.size()};
  add_pass("forward", {}, program.backward.value_or(end));
  if (program.backward) add_pass("backward", *program.backward, end);
  return text;
}

}  // namespace backtape::detail
