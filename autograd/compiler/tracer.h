#pragma once

// The transform that lists a function's primitives.

#include <backtape/autograd/compiler/program_writer.h>
#include <backtape/autograd/compiler/trace.h>
#include <backtape/autograd/ops/random.h>
#include <backtape/autograd/region.h>

#include <unordered_map>

namespace backtape::detail {

inline std::uint32_t version_of(const Tensor& x) { return x.impl().storage->version.load(std::memory_order_relaxed); }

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
      return Region::of(view, share_storage(view, source.sample) ? source.sample : latest.sample);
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

Trace* innermost_trace(Transform* from = context.transform);

/// As `trace`, with a tracer of the caller's.
Traced trace_with(const std::function<std::shared_ptr<Trace>(Traced&, GeneratorWatch&)>& make_tracer,
                  const ListFunction& function, const Tensors& samples, const Pullback& pullback);

}  // namespace backtape::detail
