#include <backtape/autograd/compiler/tracer.h>
#include <backtape/autograd/ops/factories.h>

namespace backtape::detail {

Trace* innermost_trace(Transform* from) {
  while (from != nullptr && from->type != Transform::Type::Trace) from = from->outer;
  return static_cast<Trace*>(from);
}

Traced trace_with(const std::function<std::shared_ptr<Trace>(Traced&, GeneratorWatch&)>& make_tracer,
                  const ListFunction& function, const Tensors& samples, const Pullback& pullback) {
  // The function's ops are its own, whatever op, layer, guard or checkpoint is running.
  const Override outside_op(context.op, nullptr);
  const CallerGuard outside_layer({});
  const Override unobserved(context.observer, nullptr);
  const Override unaudited(context.audit, nullptr);
  const Override unpaused(context.paused, nullptr);
  const Override outside_checkpoint(context.saved_tensor_hooks, nullptr);

  Traced result;
  result.first_storage = next_storage_id();
  GeneratorWatch generators;
  const std::shared_ptr<Trace> tracer = make_tracer(result, generators);
  const Transform::Scope running(*tracer);
  Tensors arguments;
  for (const Tensor& sample : samples) arguments.push_back(tracer->add_argument(sample));
  const Tensors outputs = function(arguments);
  tracer->add_outputs(outputs);
  if (pullback) {
    Program& program = result.program;
    program.backward = {program.steps.size(), program.inputs.size(), program.outputs.size()};
    Tensors upstream;
    for (const Tensor& output : outputs)
      upstream.push_back(tracer->add_argument(output.requires_grad() ? ones_like(output) : Tensor()));
    tracer->add_outputs(pullback(arguments, outputs, upstream));
  }
  tracer->finish();
  result.last_storage = next_storage_id();
  return result;
}

Tensors Traced::inputs_for(Tensors arguments) const {
  arguments.insert(arguments.end(), captured.begin(), captured.end());
  for (const auto& draw : draws) arguments.push_back(draw->dispatch({})[0]);
  return arguments;
}

Traced trace(const ListFunction& function, const Tensors& samples, Location where, const Pullback& pullback) {
  return trace_with([&](auto&... parts) { return std::make_shared<Trace>("compile", parts..., where); }, function,
                    samples, pullback);
}

bool is_tracing() { return innermost_trace() != nullptr; }

bool is_final_once_compiled() {
  return !is_grad_enabled() && is_transforming() && context.transform == innermost_trace();
}

Ref<Wrapper> wrapper_for_later(const Tensor& x) {
  Trace* const tracer = x.impl().wrapper ? nullptr : innermost_trace();
  return (tracer != nullptr && tracer->follows(x) ? tracer->adopt(x) : x).impl().wrapper;
}

bool write_after_call(const Tensor& target, const Tensor& values) {
  Trace* const tracer = innermost_trace();
  return tracer == context.transform && tracer->write_outside(target, values);
}

void note_gradient_by(const Tensor& input) {
  if (Trace* const tracer = innermost_trace()) tracer->note_gradient_by(input);
}

void note_watched(const WatchedCell& cell, double value) {
  for (Trace* tracer = innermost_trace(); tracer != nullptr; tracer = innermost_trace(tracer->outer))
    tracer->note_watched(cell, value);
}

}  // namespace backtape::detail

void backtape::repeat_in_compiled_calls(const std::function<void()>& work) {
  work();
  if (detail::Trace* const tracer = detail::innermost_trace()) tracer->add_effect(work);
}
