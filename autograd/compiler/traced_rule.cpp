// A user's rule holds tensors of the vmap or trace that it was made in, which would be gone by the time that it ran. So
// it is traced at once. What it holds then becomes further inputs of the op.

#include <backtape/autograd/compiler/list_step.h>
#include <backtape/autograd/compiler/trace.h>
#include <backtape/autograd/dispatch.h>
#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/rule_audit.h>
#include <backtape/autograd/storage.h>

namespace backtape::detail {
namespace {

/// Takes the op's inputs, its finished values, then what the rule holds.
struct TracedRule {
  kinds::Other kind;
  size_t input_count, result_count;
  /// Takes the same list, with the results for the finished values, and then the results' gradients.
  std::shared_ptr<const ListFunction> rule;
  std::vector<bool> is_read;
  pool::Vector<Saved> saved{};

  bool is_result(size_t index) const { return index >= input_count && index < input_count + result_count; }

  Values run(Inputs inputs) const {
    Values results;
    for (const Tensor* value : inputs.subspan(input_count, result_count)) results.push_back(alias(*value));
    return results;
  }
  void keep(Inputs inputs, std::span<const Tensor> /*results*/) {
    for (size_t i = 0; i < inputs.size(); ++i)
      saved.push_back(is_read[i] && !is_result(i) ? Saved(*inputs[i]) : Saved());
  }
  void backward(ReverseStep& step) const {
    Tensors all;
    for (size_t i = 0; i < is_read.size(); ++i) {
      all.push_back(!is_read[i]     ? Tensor()
                    : is_result(i)  ? step.value(i - input_count)
                    : saved.empty() ? step.input(i)
                                    : *saved[i]);
    }
    for (size_t i = 0; i < result_count; ++i) all.push_back(step.grad(i));
    for (size_t i = 0; Tensor & gradient : (*rule)(all)) step.give(i++, std::move(gradient));
  }
  Values batch(const BatchStep& step) const {
    Values inputs(step.inputs.begin(), step.inputs.end());
    std::vector<std::uint8_t> is_mapped;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (is_result(i)) inputs[i] = step.is_mapped[i] != 0 ? inputs[i] : step.mapped(i).clone();
      is_mapped.push_back(static_cast<std::uint8_t>(is_read[i] && (is_result(i) || step.is_mapped[i] != 0)));
    }
    is_mapped.insert(is_mapped.end(), result_count, 1);
    const auto for_each = [rule = rule, is_mapped](const Tensors& all) {
      return map_first_axis(*rule, all, is_mapped, Transform::Type::Examples, {});
    };
    return dispatch(TracedRule{kind, input_count, result_count, std::make_shared<ListFunction>(for_each), is_read},
                    Inputs(addresses_of(inputs)));
  }
};

/// Takes the inputs, the results and their gradients.
Traced trace_rule(const UserCall& call, Inputs all) {
  const size_t result_count = call.results.size();
  const size_t input_count = all.size() - result_count;
  Tensors samples;
  std::vector<std::uint8_t> needs;
  for (const Tensor* x : all) {
    const bool is_float = x->defined() && is_floating(x->dtype());
    // A compiled function may be asked for any derivative later.
    if (needs.size() < input_count)
      needs.push_back(static_cast<std::uint8_t>(is_float && (is_tracked(*x) || is_tracing())));
    samples.push_back(x->defined() ? alias(*x).requires_grad_(is_float) : *x);
  }
  for (const Tensor* result : all.last(result_count))
    samples.push_back(ones_like(*result).requires_grad_(is_floating(result->dtype())));
  const Override recording(context.grad_enabled, true);
  const auto run_rule = [&](const Tensors& arguments) {
    const std::span list = arguments;
    ListStep step(list.first(input_count), list.subspan(input_count, result_count), list.last(result_count), needs);
    const OpScope scope(call.name, {}, true);
    RuleAudit audit(call, {}, step);
    call.rule.run(call.rule.closure.get(), audit);
    return Tensors(step.gradients.begin(), step.gradients.end());
  };
  return trace(run_rule, samples, context.op != nullptr ? context.op->where : Location());
}

}  // namespace

Values apply_with_traced_rule(const UserCall& call, Inputs all) {
  const size_t result_count = call.results.size();
  TracedRule op{{call.name, kResult | kResiduals}, all.size() - result_count, result_count, {}, {}};
  Values inputs;
  for (const Tensor* x : all) inputs.push_back(*x);
  try {
    const auto traced = std::make_shared<Traced>(trace_rule(call, all));
    require(traced->changed.empty(),
            "the rule of {} changes a tensor outside itself, which vmap and compile cannot follow", call.name);
    const std::vector<std::uint32_t> uses = traced->program.use_counts();
    for (const ValueId input : std::span(traced->program.inputs).first(all.size()))
      op.is_read.push_back(input != kNoValue && uses[input] > 0);
    for (size_t i = kFirstValueBit; i < result_count; ++i) {
      require(!op.is_read[op.input_count + i],
              "under vmap and compile, the rule of {} can read only its first {} results", call.name, kFirstValueBit);
    }
    for (Tensor& held : std::exchange(traced->captured, {}))
      inputs.push_back(std::move(held)), op.is_read.push_back(true);
    op.rule = std::make_shared<ListFunction>([traced, result_count, own = std::ssize(all)](Tensors list) {
      std::rotate(list.begin() + own, list.end() - static_cast<std::ptrdiff_t>(result_count),
                  list.end());  // the gradients are arguments
      return interpret(traced->program, traced->inputs_for(list));
    });
  } catch (const Error&) {
    // Only a backward pass would have run the rule.
    op.is_read.assign(inputs.size(), false);
    op.rule = std::make_shared<ListFunction>(
        [fault = std::current_exception()](const Tensors&) -> Tensors { std::rethrow_exception(fault); });
  }
  return dispatch(op, Inputs(addresses_of(inputs)));
}

}  // namespace backtape::detail
