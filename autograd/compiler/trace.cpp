#include <backtape/autograd/compiler/index_table.h>
#include <backtape/autograd/compiler/trace.h>
#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/random.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/ops/views.h>
#include <backtape/autograd/region.h>

#include <cstring>
#include <unordered_map>

namespace backtape::detail {
namespace {

std::uint32_t version_of(const Tensor& x) { return x.impl().storage->version.load(std::memory_order_relaxed); }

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

/// Puts generators back as they were, and finds any use of them that is not a draw of the program.
class GeneratorWatch {
 public:
  GeneratorWatch() { before_draw(default_generator()); }
  GeneratorWatch(const GeneratorWatch&) = delete;
  ~GeneratorWatch() {
    for (const auto& [generator, states] : watched_) generator->set_state(states.first);
  }

  void before_draw(Generator& generator) {
    const States& states = watched_.try_emplace(&generator, generator.state(), generator.state()).first->second;
    require(states.latest == generator.state(),
            "a compiled function cannot seed a generator from outside it, or take C++ numbers from one; use rand and "
            "its kin");
  }
  void after_draw(Generator& generator) { watched_.at(&generator).latest = generator.state(); }
  void finish() {
    for (const auto& [generator, states] : watched_) before_draw(*generator);
  }

 private:
  struct States {
    States(std::uint64_t at_first, std::uint64_t now) : first(at_first), latest(now) {}
    std::uint64_t first, latest;
  };
  std::unordered_map<Generator*, States> watched_;
};

class Trace : public Transform {
 public:
  Trace(const char* transform_name, Traced& result, GeneratorWatch& generators, Location caller)
      : Transform(transform_name, Type::Trace, caller),
        program_(result.program),
        writer_(program_),
        result_(result),
        generators_(generators) {}

  bool follows(const Tensor& x) override {
    if (unwrap(x) != nullptr || !made(x)) return true;
    result_.borrows_memory |= x.impl().storage->borrowed;
    return false;
  }

  Values apply(const Primitive& op, Inputs wrapped) override {
    if (Generator* const generator = op.generator()) return draw(op, *generator);
    // Element-wise kernels, which are most, take the handles as they are. Any other `run` may call ops.
    const std::uint32_t operation = writer_.add_operation(op);
    const bool takes_handles = program_.operations[operation].category == Category::Elementwise && changes_.empty();
    pool::Vector<ValueId> operands(wrapped.size());
    Values samples(takes_handles ? 0 : wrapped.size());
    for (size_t i = 0; i < wrapped.size(); ++i) operands[i] = id_of(*wrapped[i], takes_handles ? nullptr : &samples[i]);
    // Other handles to a constant must not come to see what a step writes into it.
    const bool is_on_a_constant = operands[0] != kNoValue && program_.constant_of(operands[0]) != nullptr;
    const Primitive& runner = is_on_a_constant ? *program_.operations[operation].primitive : op;
    Values values = takes_handles ? runner.run(wrapped) : runner.run(addresses_of(samples));
    writer_.add_step(operation, operands, values.size(), where);
    for (Tensor& value : values) {
      const ValueId id = writer_.add_value(value);
      if (!value.defined()) continue;
      const bool is_view = value.impl().base && !samples.empty() && share_storage(value, samples[0]);
      if (!is_view) value.impl().base = {};
      value = wrapped_as(id, value.impl().references == 1 ? std::move(value) : alias(value));
    }
    return values;
  }

  Tensor add_argument(const Tensor& sample) {
    if (!sample.defined()) return program_.inputs.push_back(kNoValue), sample;
    const Known known = add_source(sample);
    program_.inputs.push_back(known.id);
    return traced(known).requires_grad_(sample.requires_grad());
  }

  void add_outputs(const Tensors& outputs) {
    const OpScope scope(name, where);
    for (const Tensor& output : outputs) {
      // An op refuses an outdated view, and peels off the wrappers of transforms that have ended.
      const Tensor checked = output.defined() ? output.reshape(output.shape()) : output;
      program_.outputs.push_back({know(checked).id, output.defined() && output.is_contiguous()});
    }
  }

  void finish() {
    with_caller(name, where, [&] { generators_.finish(); });
    for (const Tensor& x : result_.captured) program_.inputs.push_back(captures_.at(x.id()).id);
    program_.inputs.insert(program_.inputs.end(), drawn_.begin(), drawn_.end());
    const auto place_of = [&](ValueId input) -> size_t {
      return std::ranges::find(program_.inputs, input) - program_.inputs.begin();
    };
    for (const Change& change : changes_) {
      result_.changed.push_back(place_of(change.source.id));
      program_.outputs.push_back({change.latest.id, false});
    }
    for (const ValueId input : differentiated_) {
      if (place_of(input) < program_.inputs.size()) result_.differentiated.push_back(place_of(input));
    }
    // One that the function made for itself is gone.
    std::erase_if(result_.watched, [](const auto& seen) { return seen.first.use_count() == 1; });
  }

  void add_effect(const std::function<void()>& work) { result_.effects.push_back(work); }

  Tensor adopt(const Tensor& x) { return traced(know(x)); }

  virtual bool write_outside(const Tensor& target, const Tensor& values) {
    if (made(target) && change_of(target) == nullptr) return false;
    require(!is_grad_enabled() || !(values.requires_grad() || target.requires_grad()),
            "a compiled function cannot record a change in place to an argument or another {} tensor from outside; "
            "return the new values, or use a NoGradGuard",
            target.shape());
    const bool is_first = change_of(target) == nullptr;
    if (is_first) {
      know(target);
      const auto is_shared = [&](const Known& source) { return share_storage(source.sample, target); };
      require(std::ranges::count_if(sources_, is_shared) == 1, kSharedMemory, target.shape());
      const Known& source = *std::ranges::find_if(sources_, is_shared);
      changes_.push_back({source, source});
    }
    Change& change = *change_of(target);
    const Tensor changed = overwritten(traced(change.latest), change.region_of(target), values, !is_first);
    change.latest = know(changed);
    mark_changed(change.source.sample);
    return true;
  }

  void note_gradient_by(const Tensor& x) {
    if (!made(x) && (!x.impl().wrapper || unwrap(x) != nullptr)) differentiated_.push_back(know(x).id);
  }

  void note_watched(const WatchedCell& cell, double value) {
    if (cells_.try_emplace(cell.get(), value).second) result_.watched.emplace_back(cell, value);
  }

 protected:
  virtual ValueId id_of_constant(const Tensor& x) { return writer_.add_constant(x); }
  ValueId id_of(const Tensor& x) { return id_of(x, nullptr); }

  Program& program_;
  ProgramWriter writer_;

 private:
  static constexpr const char* kSharedMemory =
      "a compiled function cannot change a {} tensor in place that shares its memory with another of its inputs";

  /// A value of the program, with a plain tensor that holds what it is in this call.
  struct Known {
    ValueId id = kNoValue;
    Tensor sample;
  };

  /// An input that has been written to. The writes go to a copy in its layout.
  struct Change {
    Region region_of(const Tensor& view) const {
      const Tensor& whole = share_storage(view, source.sample) ? source.sample : latest.sample;
      return {whole.shape(), whole.strides(), view.shape(), view.strides(),
              (data(view) - data(whole)) / element_size(view.dtype())};
    }

    Known source;
    Known latest;
  };

  Tensor wrapped_as(ValueId id, Tensor own) const {
    Tensor handle = wrap(std::move(own), {});
    handle.impl().wrapper->id = id;
    handle.impl().wrapper->version = version_of(handle);
    return handle;
  }
  Tensor traced(const Known& known) const { return wrapped_as(known.id, alias(known.sample)); }

  Known add_source(const Tensor& x) { return sources_.emplace_back(Known{writer_.add_value(x), alias(x)}); }

  Change* change_of(const Tensor& x) {
    const auto found = std::ranges::find_if(changes_, [&](const Change& change) {
      return share_storage(x, change.source.sample) || share_storage(x, change.latest.sample);
    });
    return found != changes_.end() ? &*found : nullptr;
  }

  Known know(const Tensor& x) {
    Known known;
    known.id = id_of(x, &known.sample);
    return known;
  }

  ValueId id_of(const Tensor& x, Tensor* sample) {
    if (!x.defined()) return kNoValue;
    const Wrapper* const wrapper = unwrap(x);
    if (sample != nullptr) *sample = x.impl().wrapper ? alias(x) : x;
    if (wrapper != nullptr && wrapper->version == version_of(x)) return wrapper->id;
    if (const Change* const change = change_of(x)) {
      require(wrapper != nullptr || captures_.contains(x.id()), kSharedMemory, x.shape());
      require(!is_grad_enabled() || !x.requires_grad(),
              "a compiled function cannot differentiate by a {} tensor that it has changed in place", x.shape());
      const Override inside(context.transform, this);
      return id_of(view_region(traced(change->latest), change->region_of(x)), sample);
    }
    require(wrapper == nullptr,
            "this {} tensor was changed in place through another handle; take it again after the change", x.shape());
    if (made(x)) return id_of_constant(x);
    const auto [place, is_new] = captures_.try_emplace(x.id());
    if (is_new) result_.captured.push_back(x), place->second = add_source(x);
    return place->second.id;
  }

  /// A draw is an input, which each call makes anew.
  Values draw(const Primitive& op, Generator& generator) {
    generators_.before_draw(generator);
    Tensor sample = op.run({})[0];
    generators_.after_draw(generator);
    result_.draws.push_back(op.copy());
    drawn_.push_back(writer_.add_value(sample));
    return {wrapped_as(drawn_.back(), std::move(sample))};
  }

  Traced& result_;
  GeneratorWatch& generators_;
  std::vector<Known> sources_;  // the arguments and what is captured
  std::unordered_map<const void*, Known> captures_;
  std::unordered_map<const void*, double> cells_;
  std::vector<ValueId> drawn_;
  std::vector<ValueId> differentiated_;
  std::vector<Change> changes_;
};

class ExportTrace final : public Trace {
 public:
  struct Derived {
    Tensor handle;
    ValueId id;
    std::uint32_t version;  // the last that may hold that value
  };
  /// Those that ops have made, by their handles.
  using Constants = std::unordered_map<const void*, Derived>;

  ExportTrace(Traced& result, GeneratorWatch& generators, Location caller, std::function<bool(const Primitive&)> keeps,
              Constants& constants)
      : Trace("export", result, generators, caller), keeps_(std::move(keeps)), derived_(constants) {}

  Values apply(const Primitive& op, Inputs inputs) override {
    if (is_composed(op)) return {};
    Values values = Trace::apply(op, inputs);
    // A user's `record` adds a rule to values that are there already.
    if (op.category() != Category::Other || program_.operation_of(program_.steps.back()).is_comparable) return values;
    for (const Tensor& value : values) {
      const auto same = std::ranges::find_if(inputs, [&](const Tensor* x) { return share_storage(*x, value); });
      if (same != inputs.end()) value.impl().wrapper->id = id_of(**same);
    }
    return values;
  }

  Values pass_on(const Primitive& op, Inputs inputs) override {
    if (is_composed(op)) return {};
    // A table that is filled element by element would be copied as often.
    const auto is_being_filled = [&](const Tensor* x) { return x->defined() && version_of(*x) > 0 && !is_derived(*x); };
    if (std::ranges::any_of(inputs, is_being_filled)) return op.dispatch(inputs);
    pool::Vector<ValueId> operands;
    for (const Tensor* x : inputs) operands.push_back(id_of(*x));
    Values values = op.dispatch(inputs);
    writer_.add_step(writer_.add_operation(op), operands, values.size(), where);
    for (const Tensor& value : values) {
      const ValueId id = writer_.add_value(value);
      if (!value.defined()) continue;
      writer_.set_constant(id, snapshot(value));
      derived_.insert_or_assign(value.id(), Derived{value, id, version_of(value)});
    }
    return values;
  }

  bool write_outside(const Tensor& target, const Tensor& values) override {
    if (Trace::write_outside(target, values)) return true;
    // A write to a large part of a constant, as in making a mask, is listed as the op that would give the result.
    const Tensor base = target.impl().base ? Tensor(target.impl().base) : target;
    if (follows(base) || follows(values) || target.numel() < std::max<int64_t>(base.numel() / 8, 2)) return false;
    const Region region{base.shape(), base.strides(), target.shape(), target.strides(),
                        (data(target) - data(base)) / element_size(target.dtype())};
    const Tensor result =
        target.impl().base ? overwritten(base, region, values) : values.to(base.dtype()).expand(base.shape());
    derived_.insert_or_assign(base.id(), Derived{base, id_of(result), version_of(base) + kCountsOfAWrite});
    return false;
  }

 private:
  static constexpr std::uint32_t kCountsOfAWrite = 2;  // it is checked, and then made

  bool is_composed(const Primitive& op) const { return op.category() == Category::Fused && !keeps_(op); }

  bool is_derived(const Tensor& x) const {
    const auto found = derived_.find(x.id());
    return found != derived_.end() && version_of(x) <= found->second.version;
  }

  ValueId id_of_constant(const Tensor& x) override {
    if (!is_derived(x)) return Trace::id_of_constant(x);
    // A write through a pointer is not counted.
    const ValueId id = derived_.at(x.id()).id;
    return are_identical(row_major(x), row_major(*program_.constant_of(id))) ? id : Trace::id_of_constant(x);
  }

  std::function<bool(const Primitive&)> keeps_;
  Constants& derived_;
};

Trace* innermost_trace(Transform* from = context.transform) {
  while (from != nullptr && from->type != Transform::Type::Trace) from = from->outer;
  return static_cast<Trace*>(from);
}

/// `make_tracer(result, generators)` gives the Trace.
Traced trace_with(const auto& make_tracer, const ListFunction& function, const Tensors& samples,
                  const Pullback& pullback) {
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

}  // namespace

Tensors Traced::inputs_for(Tensors arguments) const {
  arguments.insert(arguments.end(), captured.begin(), captured.end());
  for (const auto& draw : draws) arguments.push_back(draw->dispatch({})[0]);
  return arguments;
}

Traced trace(const ListFunction& function, const Tensors& samples, Location where, const Pullback& pullback) {
  return trace_with([&](auto&... parts) { return std::make_shared<Trace>("compile", parts..., where); }, function,
                    samples, pullback);
}

Traced trace_for_export(const ListFunction& function, const Tensors& samples, Location where,
                        const std::function<bool(const Primitive&)>& keeps) {
  // A constant may come to wrap a value, and so to hold the tracer.
  ExportTrace::Constants constants;
  return trace_with([&](auto&... parts) { return std::make_shared<ExportTrace>(parts..., where, keeps, constants); },
                    function, samples, {});
}

bool is_tracing() { return innermost_trace() != nullptr; }

bool is_exporting() {
  Trace* tracer = innermost_trace();
  while (tracer != nullptr && dynamic_cast<ExportTrace*>(tracer) == nullptr) tracer = innermost_trace(tracer->outer);
  return tracer != nullptr;
}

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
