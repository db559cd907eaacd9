#include <backtape/autograd/compiler/executable.h>
#include <backtape/autograd/compiler/plan.h>
#include <backtape/autograd/ops/raw.h>

namespace backtape::detail {
namespace {

using Flags = std::vector<bool>;

bool passes_gradients(const Program& program, const Step& step) {
  return step.is_recorded && program.operation_of(step).category < Category::Constant;
}

/// Which values require gradients, if the flagged inputs do.
Flags requiring_gradients(const Program& program, std::span<const int64_t> of_inputs) {
  Flags flags(program.values.size());
  for (size_t i = 0; i < of_inputs.size(); ++i) {
    if (of_inputs[i] != 0) flags[program.inputs[i]] = true;
  }
  for (const Step& step : program.steps) {
    const auto is_flagged = [&](ValueId operand) { return operand != kNoValue && flags[operand]; };
    if (!passes_gradients(program, step) || std::ranges::none_of(program.operands_of(step), is_flagged)) continue;
    const size_t results = program.operation_of(step).primitive->result_count(step.value_count);
    for (ValueId value = step.first_value; value < step.first_value + results; ++value)
      flags[value] = is_floating(program.type_of(value).dtype);
  }
  return flags;
}

/// The gradients of the `wanted` inputs, from those of the outputs that have one. An input that none of those depends
/// on has none, as in an eager backward pass.
Tensors gradients_of(const Tensors& wanted, const Tensors& outputs, const Tensors& upstream, bool create_graph) {
  Tensors from;
  Tensors weights;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (upstream[i].defined() && outputs[i].requires_grad()) from.push_back(outputs[i]), weights.push_back(upstream[i]);
  }
  return gradients_if_any(from, wanted, weights, create_graph);
}

Tensors defined_outputs(const Program& program, const Tensors& inputs) {
  Tensors outputs = interpret(program, inputs);
  std::erase_if(outputs, [](const Tensor& output) { return !output.defined(); });
  return outputs;
}

}  // namespace

/// A plan whose backward pass takes gradients for the flagged results.
struct Executable::Planned {
  Flags has_grad;
  Plan plan;
};

/// The program for one choice of inputs that require gradients.
struct Executable::Variant {
  Flags needs;              // for each input
  Flags is_differentiable;  // for each result
  bool is_recorded = false;

  // A plan is made by the first run that needs it, since a transform may want another program.
  std::mutex mutex;
  Flags expected;  // the results that had gradients in the last backward pass, as a loss does and its logits do not
  std::vector<std::shared_ptr<const Planned>> plans;
};

struct Executable::Call {
  struct Forward {
    std::shared_ptr<const Planned> planned;
    Plan::Residuals residuals;
  };

  static constexpr kinds::Other kind{"compiled"};
  std::shared_ptr<const Executable> owner;
  std::shared_ptr<Variant> variant;
  std::shared_ptr<Forward> forward;  // if backward may follow
  pool::Vector<Saved> saved{};

  std::shared_ptr<const Planned> planned_for(Inputs inputs) const {
    constexpr size_t kMostPlans = 4;
    const std::lock_guard lock(variant->mutex);
    auto& plans = variant->plans;
    const auto found = std::ranges::find_if(plans, [&](const auto& one) { return one->has_grad == variant->expected; });
    if (found != plans.end()) return *found;
    if (plans.size() == kMostPlans) return plans[0];
    return plans.emplace_back(
        std::make_shared<Planned>(Planned{variant->expected, Plan(owner->program_for(*variant, inputs))}));
  }

  Values run(Inputs inputs) const {
    std::shared_ptr<const Planned> planned = planned_for(inputs);
    if (!forward) return planned->plan.forward(inputs, nullptr);
    forward->planned = std::move(planned);
    return forward->planned->plan.forward(inputs, &forward->residuals);
  }

  void keep(Inputs inputs, std::span<const Tensor> /*results*/) {
    saved.reserve(inputs.size());
    for (const Tensor* x : inputs) saved.push_back(x->defined() ? Saved(*x) : Saved());
    for (const size_t changed : owner->changed_) {
      const Tensor copy = copy_of(*inputs[changed]);
      share_history(copy, *inputs[changed]);
      saved[changed] = Saved(copy);
    }
  }

  void backward(ReverseStep& step) const {
    const Planned* const planned = forward && is_final() ? forward->planned.get() : nullptr;
    bool has_expected_grads = true;
    Values upstream;
    for (size_t i = 0; i < step.result_count(); ++i) {
      upstream.push_back(step.has_grad(i) ? step.grad(i) : Tensor());
      has_expected_grads &= planned == nullptr || step.has_grad(i) == planned->has_grad[i];
    }
    if (!has_expected_grads) {
      const std::lock_guard lock(variant->mutex);
      for (size_t i = 0; i < upstream.size(); ++i) variant->expected[i] = upstream[i].defined();
    }
    bool is_planned = planned != nullptr && has_expected_grads && planned->plan.has_backward();
    for (size_t i = 0; i < step.input_count(); ++i) is_planned &= !step.needs(i) || variant->needs[i];
    Values gradients = is_planned ? planned->plan.backward(forward->residuals, addresses_of(upstream))
                                  : derived_gradients(step, upstream);
    for (size_t i = 0; i < gradients.size(); ++i) step.give(i, std::move(gradients[i]));
  }

  /// These run the forward pass again, and can be differentiated and transformed.
  Values derived_gradients(const ReverseStep& step, const Values& upstream) const {
    const bool create_graph = is_grad_enabled();
    Key key = {'g', static_cast<int64_t>(create_graph)};
    Values inputs;
    for (size_t i = 0; i < saved.size(); ++i)
      inputs.push_back(*saved[i]), key.push_back(static_cast<int64_t>(step.needs(i)));
    inputs.insert(inputs.end(), upstream.begin(), upstream.end());
    return owner->call_derived(key, inputs, [&](const Tensors& all) {
      const auto middle = all.begin() + std::ssize(saved);
      Tensors at(all.begin(), middle);
      Tensors wanted(at.size());
      for (size_t i = 0; i < at.size(); ++i) {
        if (step.needs(i)) wanted[i] = at[i].requires_grad_();
      }
      return gradients_of(wanted, defined_outputs(owner->program, at), {middle, all.end()}, create_graph);
    });
  }

  Values tangents(const ForwardStep& step) const {
    Values inputs(step.inputs.begin(), step.inputs.end());
    inputs.insert(inputs.end(), step.tangents.begin(), step.tangents.end());
    return owner->call_derived({'t'}, inputs, [&](const Tensors& all) {
      const auto middle = all.begin() + std::ssize(step.inputs);
      return push_forward(std::bind_front(defined_outputs, std::cref(owner->program)), {all.begin(), middle},
                          {middle, all.end()}, owner->where_)
          .tangents;
    });
  }

  Values batch(const BatchStep& step) const {
    Key key = {'b', step.size};
    key.insert(key.end(), step.is_mapped.begin(), step.is_mapped.end());
    return owner->call_derived(key, {step.inputs.begin(), step.inputs.end()}, [&](const Tensors& all) {
      return map_first_axis(std::bind_front(defined_outputs, std::cref(owner->program)), all, step.is_mapped,
                            Transform::Type::Examples, owner->where_);
    });
  }
};

Executable::Executable(Program traced, std::vector<size_t> changed, Location caller)
    : program(std::move(traced)), changed_(std::move(changed)), where_(caller) {}

std::shared_ptr<Executable::Variant> Executable::variant_for(Inputs inputs) const {
  Key key;
  key.reserve(inputs.size());
  for (const Tensor* x : inputs) key.push_back(static_cast<int64_t>(is_grad_enabled() && needs_gradient(*x)));
  return variants_.find_or_make(key, [&] {
    auto variant = std::make_shared<Variant>();
    variant->needs.assign(key.begin(), key.end());
    const Flags flags = requiring_gradients(program, key);
    for (const Program::Output& output : program.outputs) {
      if (output.value == kNoValue) continue;
      variant->is_differentiable.push_back(flags[output.value]);
      variant->is_recorded |= flags[output.value];
    }
    variant->expected = variant->is_differentiable;
    return variant;
  });
}

Program Executable::program_for(const Variant& variant, Inputs inputs) const {
  if (variant.is_recorded) {
    const Override recording(context.grad_enabled, true);
    Tensors samples;
    for (const Tensor* x : inputs)
      samples.push_back(x->defined() ? alias(*x).requires_grad_(variant.needs[samples.size()]) : *x);
    bool has_run_forward = false;
    const auto pullback = [&](Tensors wanted, const Tensors& outputs, Tensors upstream) {
      has_run_forward = true;
      for (size_t i = 0; i < upstream.size(); ++i) upstream[i] = variant.expected[i] ? upstream[i] : Tensor();
      for (Tensor& x : wanted) x = needs_gradient(x) ? x : Tensor();
      return gradients_of(wanted, outputs, upstream, false);
    };
    try {
      Program both = trace(std::bind_front(defined_outputs, std::cref(program)), samples, where_, pullback).program;
      // The interpretation may have laid them out otherwise.
      auto output = both.outputs.begin();
      for (const Program::Output& own : program.outputs) {
        if (own.value != kNoValue) output++->is_contiguous = own.is_contiguous;
      }
      return simplified(std::move(both), changed_);
    } catch (const Error&) {
      if (!has_run_forward) throw;  // otherwise backward will, if it is ever called
    }
  }
  Program forward = program;
  std::erase_if(forward.outputs, [](const Program::Output& output) { return output.value == kNoValue; });
  return simplified(std::move(forward), changed_);
}

Values Executable::call(Inputs inputs) const {
  const OpScope scope("compiled", where_);
  const std::shared_ptr<Variant> variant = variant_for(inputs);
  const Override recording(context.grad_enabled, variant->is_recorded || (is_grad_enabled() && is_transforming()));
  const auto forward =
      variant->is_recorded ? std::allocate_shared<Call::Forward>(pool::Allocator<Call::Forward>()) : nullptr;
  Values results = dispatch(Call{shared_from_this(), variant, forward}, inputs);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].requires_grad() && !variant->is_differentiable[i]) results[i] = without_history(results[i]);
  }
  if (results.size() == program.outputs.size()) return results;
  Values outputs;
  for (auto next = results.begin(); const Program::Output& output : program.outputs) {
    outputs.push_back(output.value == kNoValue ? Tensor() : std::move(*next++));
  }
  return outputs;
}

Values Executable::call_derived(const Key& key, const Values& inputs, const ListFunction& function) const {
  Key whole = key;
  for (const Tensor& x : inputs) whole.push_back(static_cast<int64_t>(x.defined()));
  const std::shared_ptr<const Executable> derived = derived_.find_or_make(whole, [&] {
    const Override recording(context.grad_enabled, true);
    Tensors samples;
    for (const Tensor& x : inputs) samples.push_back(x.defined() ? alias(x) : x);
    return std::make_shared<Executable>(trace(function, samples, where_).program, std::vector<size_t>(), where_);
  });
  if (!is_tracing()) return derived->call(addresses_of(inputs));
  // An outer trace takes the steps one by one, and so can fuse them with its own.
  const Tensors outputs = interpret(derived->program, {inputs.begin(), inputs.end()});
  return {outputs.begin(), outputs.end()};
}

std::string Executable::describe(Inputs inputs) const {
  const std::shared_ptr<Variant> variant = variant_for(inputs);
  const std::lock_guard lock(variant->mutex);
  const Program own = program_for(*variant, inputs);
  std::vector<std::string> notes;
  const Plan plan(own, &notes);
  return listing_of(own, notes);
}

}  // namespace backtape::detail
