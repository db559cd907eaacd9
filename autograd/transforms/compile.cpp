// Keeps a function's programs, and makes sure that none is used once what it was traced from has changed.

#include <backtape/autograd/compiler/executable.h>
#include <backtape/autograd/entry.h>
#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/shard.h>
#include <backtape/autograd/storage.h>
#include <backtape/autograd/transforms/compile.h>

namespace backtape::detail {

/// A tensor that the function read from a global or a member.
class Capture {
 public:
  explicit Capture(Tensor x)
      : tensor(std::move(x)),
        strides_(tensor.strides()),
        dtype_(tensor.dtype()),
        requires_grad_(tensor.requires_grad()) {
    ++tensor.impl().captures;
  }
  Capture(const Capture& other) : Capture(other.tensor) {}
  ~Capture() { --tensor.impl().captures; }

  /// Whether the variable may now hold another tensor.
  bool is_gone() const {
    const TensorImpl& impl = tensor.impl();
    return impl.reassignments != reassignments_ || impl.references <= impl.captures;
  }
  bool is_as_traced() const {
    return !is_gone() && tensor.dtype() == dtype_ && tensor.requires_grad() == requires_grad_ &&
           tensor.strides() == strides_;
  }

  const Tensor tensor;

 private:
  std::uint32_t reassignments_ = tensor.impl().reassignments;
  Shape strides_;
  DType dtype_;
  bool requires_grad_;
};

struct Specialization {
  bool is_gone() const { return std::ranges::any_of(captures, &Capture::is_gone); }
  bool is_current() const {
    return std::ranges::all_of(captures, &Capture::is_as_traced) &&
           std::ranges::all_of(traced.watched, [](const auto& seen) {
             return std::bit_cast<int64_t>(seen.first->load()) == std::bit_cast<int64_t>(seen.second);
           });
  }

  Traced traced;  // without its program and what it captured
  std::vector<Capture> captures;
  std::shared_ptr<const Executable> executable;
  std::shared_ptr<const void> structure;
  std::atomic<bool> is_checked = false;
};

namespace {

bool is_debugging() {
  const Observer* observer = context.observer;
  while (observer != nullptr && !observer->is_debugging()) observer = observer->outer;
  return observer != nullptr;
}

/// Whether the program means what the function does on these inputs. It takes them all as unrelated.
bool suits(const Traced& traced, Inputs inputs) {
  const auto relates_to_another = [&](size_t one, const auto& are_related) {
    for (size_t other = 0; other < inputs.size(); ++other) {
      if (other != one && inputs[other]->defined() && are_related(*inputs[other], *inputs[one])) return true;
    }
    return false;
  };
  const auto is_shared = [&](size_t changed) {
    return is_transforming() || relates_to_another(changed, share_storage);
  };
  const auto reaches_another = [&](size_t by) { return relates_to_another(by, depends_on); };
  return !traced.borrows_memory && std::ranges::none_of(traced.changed, is_shared) &&
         std::ranges::none_of(traced.differentiated, reaches_another) &&
         std::ranges::none_of(inputs, [](const Tensor* x) { return is_sharded(*x); });
}

}  // namespace

class ProgramCache {
 public:
  explicit ProgramCache(Location caller) : where(caller) {}

  std::shared_ptr<Specialization> find(CompiledCall& call) {
    Key& key = call.key;
    key.push_back(static_cast<int>(is_grad_enabled()) + 2 * static_cast<int>(is_recomputing()));
    for (const Tensor& x : call.tensors) {
      key.push_back(x.defined() ? static_cast<int>(x.dtype()) + 8 * static_cast<int>(x.requires_grad()) + 16 * x.dim()
                                : -1);
      for (int64_t axis = 0; x.defined() && axis < x.dim(); ++axis)
        key.push_back(x.shape()[axis]), key.push_back(x.strides()[axis]);
    }
    std::shared_ptr<Specialization> found =
        known_.find(key, [](const Specialization& one) { return one.is_current(); });
    if (found && (found->traced.borrows_memory || (found->is_checked && !is_debugging()))) return found;

    const std::shared_ptr<Specialization> fresh = specialize(call);
    if (found && !reads_what_was_made_by(*fresh, *found)) {
      require_same(*fresh, *found);
      found->is_checked = true;
      return found;
    }
    // Other tensors in the same variables mostly leave the program as it was.
    const auto is_same = [&](const Specialization& one) {
      return one.traced.changed == fresh->traced.changed &&
             !first_difference(one.executable->program, fresh->executable->program);
    };
    if (const auto earlier = known_.find(key, is_same); earlier && is_transparent(earlier->executable->program))
      fresh->executable = earlier->executable;
    known_.erase_if([&](const Specialization& one) { return one.is_gone() || &one == found.get(); });
    return known_.add(key, fresh);
  }

  const Location where;

 private:
  std::shared_ptr<Specialization> specialize(const CompiledCall& call) const {
    auto fresh = std::make_shared<Specialization>();
    Traced& traced = fresh->traced;
    traced = trace([&](const Tensors& arguments) { return call.function(arguments, fresh->structure); },
                   {call.tensors.begin(), call.tensors.end()}, where);
    fresh->captures.reserve(traced.captured.size());
    for (Tensor& x : std::exchange(traced.captured, {})) fresh->captures.emplace_back(std::move(x));
    fresh->executable = std::make_shared<Executable>(std::move(traced.program), traced.changed, where);
    return fresh;
  }

  static bool is_transparent(const Program& program) {
    return std::ranges::all_of(program.operations, &Operation::is_comparable);
  }

  /// As when a function fills a table of its own on its first call.
  static bool reads_what_was_made_by(const Specialization& later, const Specialization& first) {
    return std::ranges::any_of(later.captures, [&](const Capture& capture) {
      const std::uint64_t storage = capture.tensor.impl().storage->id;
      return storage > first.traced.first_storage && storage < first.traced.last_storage;
    });
  }

  void require_same(const Specialization& now, const Specialization& before) const {
    std::optional<std::string> difference = first_difference(before.executable->program, now.executable->program);
    const auto id_of = [](const Capture& capture) { return capture.tensor.id(); };
    const auto attributes_of = [](const auto& draw) {
      Attributes attributes;
      draw->append_attributes(attributes);
      return attributes;
    };
    if (!difference && !std::ranges::equal(now.captures, before.captures, {}, id_of, id_of))
      difference = "it reads other tensors";
    if (!difference && !std::ranges::equal(now.traced.draws, before.traced.draws, {}, attributes_of, attributes_of))
      difference = "it draws other numbers";
    if (!difference) return;
    with_caller("compile", where, [&] {
      fail(
          "the function did something else when it ran again: {}. Pass what changes as an argument, or keep it in a "
          "Watched",
          *difference);
    });
  }

  Recent<Specialization> known_;
};

namespace {

pool::Vector<const Tensor*> inputs_of(const CompiledCall& call, const Specialization& found) {
  pool::Vector<const Tensor*> inputs = addresses_of(call.tensors);
  for (const Capture& capture : found.captures) inputs.push_back(&capture.tensor);
  return inputs;
}

Values draw(const Traced& traced, Location where) {
  const OpScope scope("compiled", where);
  Values drawn;
  for (const auto& one : traced.draws) drawn.push_back(one->dispatch({})[0]);
  return drawn;
}

}  // namespace

std::shared_ptr<ProgramCache> make_program_cache(Location where) { return std::make_shared<ProgramCache>(where); }

std::optional<CompiledResult> run_compiled(ProgramCache& cache, CompiledCall& call) {
  // An outer trace takes the steps as its own. Ops on a shard of a batch talk to other processes.
  if (is_tracing() || std::ranges::any_of(call.tensors, is_sharded)) return std::nullopt;
  const std::shared_ptr<const Specialization> found = cache.find(call);
  const Traced& traced = found->traced;
  pool::Vector<const Tensor*> inputs = inputs_of(call, *found);
  if (is_debugging() || !suits(traced, inputs)) return std::nullopt;

  const Values drawn = traced.draws.empty() ? Values() : draw(traced, cache.where);
  for (const Tensor& x : drawn) inputs.push_back(&x);
  Values outputs = found->executable->call(inputs);
  const size_t count = outputs.size() - traced.changed.size();
  for (size_t i = 0; i < traced.changed.size(); ++i) {
    const NoGradGuard no_grad;
    inputs[traced.changed[i]]->copy_({outputs[count + i], cache.where});
  }
  for (const auto& effect : traced.effects) effect();
  outputs.resize(count);
  return CompiledResult{std::move(outputs), found->structure};
}

std::string describe_compiled(ProgramCache& cache, CompiledCall& call) {
  const std::shared_ptr<const Specialization> found = cache.find(call);
  const Program& program = found->executable->program;
  pool::Vector<const Tensor*> inputs = inputs_of(call, *found);
  Values drawn;
  for (const ValueId input : std::span(program.inputs).subspan(inputs.size()))
    drawn.push_back(zeros(program.type_of(input).shape, program.type_of(input).dtype));
  for (const Tensor& x : drawn) inputs.push_back(&x);
  return found->executable->describe(inputs);
}

}  // namespace backtape::detail
