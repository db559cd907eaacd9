// The backward sweep. It keeps all its state to itself, so it is re-entrant and writes to no entry
// except to drop a used rule or to fill a `grad`.

#include <backtape/autograd/backward.h>
#include <backtape/autograd/compiler/trace.h>
#include <backtape/autograd/entry.h>
#include <backtape/autograd/ops/arithmetic.h>
#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/ops/reductions.h>
#include <backtape/autograd/region.h>
#include <backtape/autograd/wrapper.h>

#include <algorithm>
#include <map>
#include <unordered_set>

namespace backtape {
namespace detail {
namespace {

/// One output of one entry, ordered so that the next to be swept comes first.
struct OutputRef {
  std::uint64_t position = 0;
  Entry* entry = nullptr;
  std::size_t output = 0;

  OutputRef() = default;
  OutputRef(Entry* at, std::size_t index) : position(at->position), entry(at), output(index) {}
  explicit OutputRef(const Edge& edge) : OutputRef(edge.entry.get(), edge.output) {}
  bool operator<(const OutputRef& other) const {
    if (position != other.position) return position > other.position;
    return entry != other.entry ? std::less<>()(entry, other.entry) : output < other.output;
  }
};

template <class Value>
using OutputMap = std::map<OutputRef, Value, std::less<>, pool::Allocator<std::pair<const OutputRef, Value>>>;
using Gradients = OutputMap<Tensor>;

const Shape& shape_of(const Edge& edge) { return edge.entry->outputs()[edge.output].shape; }

/// A tensor that has a history, and no elements.
[[gnu::noinline]] Tensor stand_in(const Edge& history) {
  Tensor handle = allocate({0}, kFloat32);
  handle.impl().set_history(history);
  return handle;
}

[[gnu::noinline]] Tensor fitted(const Tensor& gradient, const Output& output) {
  return (gradient.shape() == output.shape ? gradient : sum_to(gradient, output.shape)).to(output.dtype);
}

bool is_writable(const Tensor& gradient) {
  return !gradient.impl().wrapper && is_sole_owner(gradient) && is_dense(gradient);
}

/// Addition hands one buffer to two inputs, so only a buffer that is ours alone is added to in place.
void accumulate(Tensor& total, Tensor& term) {
  if (!total.defined()) {
    total = std::move(term);
  } else if (!is_final() || !(is_writable(total) || is_writable(term))) {
    total = total + term;
  } else {
    if (!is_writable(total)) std::swap(total, term);
    add_into(total, term);
  }
}

/// The gradients that wait for their entries. The first has a slot of its own, which spares a chain the tree.
class PendingGradients {
 public:
  bool empty() const { return !first_gradient_.defined() && others_.empty(); }
  const OutputRef& first() const { return first_gradient_.defined() ? first_place_ : others_.begin()->first; }

  Tensor take_first() {
    if (first_gradient_.defined()) return std::move(first_gradient_);
    return std::move(others_.extract(others_.begin()).mapped());
  }

  const Tensor* find(const OutputRef& place) const {
    if (first_gradient_.defined() && first_place_.entry == place.entry && first_place_.output == place.output)
      return &first_gradient_;
    const auto found = others_.find(place);
    return found != others_.end() ? &found->second : nullptr;
  }

  /// Undefined if nothing waits there.
  Tensor take(const OutputRef& place) {
    if (!empty() && !(first() < place) && !(place < first())) return take_first();
    auto node = others_.extract(place);
    return node ? std::move(node.mapped()) : Tensor();
  }

  void add(const OutputRef& place, Tensor&& gradient) {
    if (!place.entry->is_leaf() && (empty() || place < first())) {
      if (first_gradient_.defined()) others_.emplace_hint(others_.begin(), first_place_, std::move(first_gradient_));
      first_place_ = place;
      first_gradient_ = std::move(gradient);
    } else {
      accumulate(first_gradient_.defined() && !(first_place_ < place) ? first_gradient_ : others_[place], gradient);
    }
  }

 private:
  OutputRef first_place_;
  Tensor first_gradient_;
  Gradients others_;
};

/// The gradients of regions that wait for one place.
struct Parts {
  pool::Vector<Part> list;
  int64_t size = 0;  // roughly, in elements
};

class Sweep final : public ReverseStep {
 public:
  Sweep(bool retain_graph, bool create_graph)
      : retain_graph_(retain_graph), mode_(context.grad_enabled, create_graph) {}

  void seed(const Tensor& output, const Tensor& upstream) {
    require(needs_gradient(output), "the tensor does not require a gradient: no input did, or recording was off");
    require(upstream.defined() || output.numel() == 1,
            "a tensor of shape {} needs an upstream gradient, or a sum or mean first", output.shape());
    require(!upstream.defined() || upstream.shape() == output.shape(),
            "the upstream gradient has the shape {}, and the tensor {}",
            upstream.defined() ? upstream.shape() : Shape(), output.shape());
    roots_.push_back(output.impl().edge);
    pending_.add(OutputRef(roots_.back()), upstream.defined() ? upstream.to(output.dtype()) : ones_like(output));
  }

  /// Collects these inputs' gradients instead of filling `grad`s, and skips entries that lead to none.
  void restrict_to(const std::vector<Tensor>& inputs) {
    restricted_ = true;
    for (const Tensor& input : inputs) {
      if (input.defined())
        lowest_ = std::min(lowest_, wanted_.try_emplace(OutputRef(input.impl().edge)).first->first.position);
    }
    if (!wanted_.empty()) highest_ = wanted_.begin()->first.position;
  }

  void run() {
    // Rules and hooks are code of their own, even if this sweep runs inside an op, a layer or a checkpoint.
    const Override outside_op(context.op, nullptr);
    const CallerGuard outside_layer({});
    const Override outside_checkpoint(context.saved_tensor_hooks, nullptr);
    std::vector<std::function<void()>> afterwards;
    const Override own_list(context.after_backward, restricted_ ? nullptr : &afterwards);
    const Override unaudited(context.audit, nullptr);
    while (settle_parts(), !pending_.empty()) {
      entry_ = pending_.first().entry;
      entry_->prefetch_inputs(), entry_->prefetch_earlier();
      const size_t outputs = entry_->outputs().size();
      grads_ = outputs == 1 ? std::span(&only_grad_, 1) : (several_grads_.resize(outputs), std::span(several_grads_));
      do {
        const size_t output = pending_.first().output;
        grads_[output] = pending_.take_first();
        if (restricted_ || entry_->outputs()[output].state) finish(OutputRef(entry_, output), grads_[output]);
      } while (outputs > 1 && !pending_.empty() && pending_.first().entry == entry_);
      if (!entry_->is_leaf() && (!restricted_ || is_useful(*entry_))) run_rule();
      for (Tensor& used : grads_) used = Tensor();
    }
    for (const auto& work : afterwards) work();
  }

  const Tensor& gradient_of(const Tensor& input) { return wanted_.at(OutputRef(input.impl().edge)); }

 private:
  using EntrySet =
      std::unordered_set<const Entry*, std::hash<const Entry*>, std::equal_to<>, pool::Allocator<const Entry*>>;

  /// Parts are added up once they have as many elements as the whole, which bounds both time and memory.
  void add_part(const OutputRef& place, const Part& part) {
    if (const Tensor* const total = is_final() && part.region.is_box() ? pending_.find(place) : nullptr;
        total != nullptr && is_writable(*total) && !part.gradient.impl().wrapper) {
      return add_into(*total, part);
    }
    Parts& parts = parts_[place];
    parts.list.push_back(part);
    parts.size += part.gradient.numel() + 64;
    if (parts.size >= part.region.whole.numel() && !is_exporting()) add_up(place, parts_.extract(place).mapped());
  }

  void add_up(const OutputRef& place, const Parts& parts) {
    Tensor total = with_parts(pending_.take(place), parts.list);
    pending_.add(place, std::move(total));
  }

  /// Adds up the parts whose turn has come. Those of x[i] in x[i][j] go straight on to x, unless
  /// a hook or the caller wants the gradient of x[i].
  void settle_parts() {
    while (!parts_.empty() && (pending_.empty() || parts_.begin()->first < OutputRef(pending_.first().entry, SIZE_MAX)))
        [[unlikely]] {
      const auto node = parts_.extract(parts_.begin());
      Entry& entry = *node.key().entry;
      const bool may_pass = entry.primitive != nullptr && entry.inputs()[0].entry && !entry.outputs()[0].state &&
                            !wanted_.contains(node.key());
      Parts staying;
      for (Part& part : node.mapped().list) {
        if (may_pass && part.region.is_box() && entry.primitive->locate(part.region, shape_of(entry.inputs()[0]))) {
          add_part(OutputRef(entry.inputs()[0]), part);
        } else if (const Tensor* const total = takes_parts(node.key()); total != nullptr && part.region.is_box()) {
          add_into(*total, Part{part.region, copy_of(part.gradient)});  // it could be a view of the total
          mark_changed(*total);
        } else {
          staying.list.push_back(std::move(part));
        }
      }
      if (!staying.list.empty()) add_up(node.key(), staying);
    }
  }

  /// The `grad` of a leaf, if it is there already and nobody needs to see this pass's gradient whole.
  const Tensor* takes_parts(const OutputRef& place) const {
    const GradState* const state = place.entry->outputs()[place.output].state.get();
    const bool takes = !is_transforming() && place.entry->is_leaf() && fills(*state) && state->hooks.empty() &&
                       state->grad.defined() && is_dense(state->grad);
    return takes ? &state->grad : nullptr;
  }

  /// A checkpoint's second run repeats any backward pass inside it.
  bool fills(const GradState& state) const { return state.keeps_grad && !restricted_ && !is_recomputing(); }

  bool leads_on(const Edge& edge) const {
    if (!edge.entry) return false;
    return !restricted_ || is_useful(*edge.entry.get()) || is_wanted(OutputRef(edge));
  }

  /// Whether its rule gives something to a wanted input, at once or through other entries.
  bool is_useful(Entry& entry) const {
    if (entry.position <= lowest_) return false;
    return (entry.source == wanted_source_ && entry.source != &entry) || is_found_useful(entry);
  }

  [[gnu::noinline]] bool is_found_useful(Entry& entry) const {
    if (!dead_ends_ && entry.source != &entry && is_wanted(OutputRef(entry.source, 0))) {
      return wanted_source_ = entry.source, true;
    }
    return !(dead_ends_ ? *dead_ends_ : find_dead_ends()).contains(&entry);
  }

  const EntrySet& find_dead_ends() const {
    EntrySet& found = dead_ends_.emplace();
    const auto is_dead_end = [this](Entry& entry) {
      return std::ranges::none_of(entry.inputs(), [this](const Edge& edge) { return leads_on(edge); });
    };
    // Mostly every entry leads on, which one pass shows. Otherwise a second finds all that do not, inputs first.
    pool::Vector<Entry*> entries;
    std::size_t up_to_last_dead_end = 0;
    for_each_entry(roots_, lowest_, [&](Entry& entry) {
      entries.push_back(&entry);
      if (is_dead_end(entry)) up_to_last_dead_end = entries.size();
    });
    for (std::size_t i = up_to_last_dead_end; i-- > 0;) {
      if (is_dead_end(*entries[i])) found.insert(entries[i]);
    }
    return found;
  }

  bool is_wanted(const OutputRef& place) const { return place.position <= highest_ && wanted_.contains(place); }

  /// Called once an output's gradient is complete.
  void finish(const OutputRef& place, Tensor& gradient) {
    if (GradState* state = entry_->outputs()[place.output].state.get()) {
      for (std::size_t i = 0; i < state->hooks.size(); ++i) run_hook(*state->hooks[i], gradient);
      if (fills(*state)) add_to_grad(state->grad, gradient);
    }
    if (restricted_ && is_wanted(place)) wanted_[place] = gradient;
  }

  static void run_hook(const Hook& registered, Tensor& gradient) {
    if (!registered) return;
    // The hook may change its gradient in place, or remove itself.
    if (!is_grad_enabled() && !is_writable(gradient)) gradient = gradient.clone();
    const Tensor replacement = Hook(registered)(gradient);
    if (!replacement.defined()) return;
    require(replacement.shape() == gradient.shape(), "a hook turned a gradient of shape {} into one of {}",
            gradient.shape(), replacement.shape());
    gradient = replacement.to(gradient.dtype());
  }

  void add_to_grad(Tensor& total, const Tensor& gradient) const {
    require(!is_wrapped(gradient), "backward: a grad() cannot hold a tensor of a transform; use grad(output, inputs)");
    if (!total.defined()) {
      total = entry_->is_leaf() && is_writable(gradient) ? gradient.detach() : copy_of(gradient);
      return;
    }
    if (!is_dense(total)) total = copy_of(total);
    add_into(total, share_storage(total, gradient) ? copy_of(gradient) : gradient);
    mark_changed(total);
  }

  void run_rule() {
    const OpScope scope(entry_->name, entry_->where, true);
    require(entry_->primitive != nullptr,
            "an earlier backward pass has freed this op's saved values; give that one {{.retain_graph = true}}");
    entry_->primitive->backward(*this);
    if (!retain_graph_) entry_->release_saved();
  }

  // What the primitive sees.

  std::size_t input_count() const override { return entry_->inputs().size(); }
  std::size_t result_count() const override { return entry_->outputs().size(); }
  const Shape& input_shape(std::size_t index) const override { return shape_of(entry_->inputs()[index]); }

  Tensor input(std::size_t index) const override {
    const Saved* const saved = index < kFirstValueBit ? entry_->saved(index) : nullptr;
    return saved != nullptr ? **saved : stand_in(entry_->inputs()[index]);
  }

  Tensor value(std::size_t index) const override {
    const Saved* const saved = entry_->saved(kFirstValueBit + index);
    Tensor found = saved != nullptr ? **saved : stand_in({});
    if (is_grad_enabled() && index < result_count()) tie_to_entry(found, index);
    return found;
  }

  /// A result is saved without its history, which would own it.
  [[gnu::noinline]] void tie_to_entry(const Tensor& result, std::size_t index) const {
    result.impl().set_history({Ref<Entry>::share(entry_), static_cast<std::uint32_t>(index)});
    result.impl().detached_at = 0;
  }

  bool has_grad(std::size_t result) const override { return grads_[result].defined(); }

  const Tensor& grad(std::size_t result) override {
    require(result < grads_.size(), "the op has no result {}", result);
    if (!grads_[result].defined()) {
      grads_[result] = zeros(entry_->outputs()[result].shape, entry_->outputs()[result].dtype);
    }
    return grads_[result];
  }

  bool needs(std::size_t input) const override {
    require(input < entry_->inputs().size(), "the op has no input {}", input);
    return leads_on(entry_->inputs()[input]);
  }

  void give(std::size_t input, Tensor gradient) override {
    if (!needs(input) || !gradient.defined()) return;
    const Edge& edge = entry_->inputs()[input];
    const Output& wanted = edge.entry->outputs()[edge.output];
    if (gradient.shape() != wanted.shape || gradient.dtype() != wanted.dtype) gradient = fitted(gradient, wanted);
    if (context.observer != nullptr) notify_produced(gradient);
    pending_.add(OutputRef(edge), std::move(gradient));
  }

  void give_part(std::size_t input, const Part& part) override {
    if (!needs(input)) return;
    if (context.observer != nullptr) notify_produced(part.gradient);
    add_part(OutputRef(entry_->inputs()[input]), part);
  }

  bool retain_graph_;
  Override<bool> mode_;       // unlike a user's guard, it lets tangents through
  pool::Vector<Edge> roots_;  // they keep every reachable entry alive
  PendingGradients pending_;
  OutputMap<Parts> parts_;
  Entry* entry_ = nullptr;
  std::span<Tensor> grads_;  // of entry_'s results, in one of the next two
  Tensor only_grad_;
  Values several_grads_;

  bool restricted_ = false;
  Gradients wanted_;
  std::uint64_t lowest_ = UINT64_MAX;  // the positions of those
  std::uint64_t highest_ = 0;
  mutable const Entry* wanted_source_ = nullptr;
  mutable std::optional<EntrySet> dead_ends_;
};

}  // namespace

Tensors gradients_if_any(const Tensors& outputs, const Tensors& inputs, const Tensors& upstream, bool create_graph) {
  Sweep sweep(create_graph, create_graph);
  for (std::size_t i = 0; i < outputs.size(); ++i) sweep.seed(outputs[i], upstream[i]);
  sweep.restrict_to(inputs);
  sweep.run();
  Tensors gradients;
  for (const Tensor& input : inputs) gradients.push_back(input.defined() ? sweep.gradient_of(input) : input);
  return gradients;
}

}  // namespace detail

void Tensor::backward(BackwardOptions options, Location where) const { backward(Tensor(), options, where); }

void Tensor::backward(const Tensor& upstream, BackwardOptions options, Location where) const {
  detail::refuse_if_isolated("backward", where, "use grad(output, inputs)");
  detail::Sweep sweep(options.retain_graph, false);
  detail::with_caller("backward", where, [&] { sweep.seed(*this, upstream); });
  sweep.run();
}

std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const std::vector<Tensor>& upstream, GradOptions options, Location where) {
  detail::Sweep sweep(options.retain_graph.value_or(options.create_graph), options.create_graph);
  detail::with_caller("grad", where, [&] {
    require(upstream.empty() || upstream.size() == outputs.size(), "{} outputs have {} upstream gradients",
            outputs.size(), upstream.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      require(inputs[i].requires_grad(), "input {} does not require a gradient; call requires_grad_() on it first", i);
      if (is_transforming()) detail::note_gradient_by(inputs[i]);
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (options.allow_unused && !detail::needs_gradient(outputs[i])) continue;
      sweep.seed(outputs[i], upstream.empty() ? Tensor() : upstream[i]);
    }
  });
  sweep.restrict_to(inputs);
  sweep.run();

  std::vector<Tensor> gradients;
  detail::with_caller("grad", where, [&] {
    for (const Tensor& input : inputs) {
      const Tensor& found = sweep.gradient_of(input);
      require(found.defined() || options.allow_unused,
              "the outputs do not depend on input {}; {{.allow_unused = true}} gives zeros for it", gradients.size());
      // Two inputs can be handed one buffer, and the caller may change either gradient in place.
      const bool is_own = found.defined() && detail::is_sole_owner(found) && detail::is_dense(found);
      gradients.push_back(is_own ? found : found.defined() ? found.clone() : zeros_like(input));
    }
  });
  return gradients;
}

std::vector<Tensor> grad(const Input& output, const std::vector<Tensor>& inputs, GradOptions options) {
  return grad(std::vector<Tensor>(1, output), inputs, std::vector<Tensor>(), options, output.where);
}

std::vector<Tensor> grad(const Input& output, std::initializer_list<Tensor> inputs, GradOptions options) {
  return grad(output, std::vector(inputs), options);
}

Tensor grad(const Input& output, const Tensor& input, GradOptions options) {
  return grad(output, std::vector(1, input), options)[0];
}

}  // namespace backtape
