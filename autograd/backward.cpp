// The backward sweep. It keeps all its state to itself, so it is re-entrant and writes to no entry
// except to drop a used rule or to fill a `grad`.

#include <backtape/autograd/backward.h>
#include <backtape/autograd/kernels/pool.h>
#include <backtape/autograd/ops/arithmetic.h>
#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/ops/reductions.h>
#include <backtape/autograd/region.h>

#include <algorithm>
#include <map>
#include <set>

namespace backtape {
namespace detail {

void make_recordable(std::span<Tensor> results, std::span<const Tensor* const> inputs) {
  for (Tensor& result : results) {
    const TensorImpl& impl = result.impl();
    if (impl.references.load(std::memory_order_acquire) == 1 && !impl.edge.entry) continue;
    const bool is_an_input = std::ranges::any_of(inputs, [&](const Tensor* input) {
      return input->defined() && input->impl().storage.get() == impl.storage.get();
    });
    result = is_an_input ? copy_of(result) : result.detach();
  }
}

void pass_on_partial(std::span<const Tensor> results, std::span<const Tensor* const> inputs) {
  if (std::ranges::none_of(inputs, [](const Tensor* x) { return x->defined() && x->impl().partial; })) return;
  for (const Tensor& result : results) result.impl().partial = true;
}

namespace {

/// One output of one entry, ordered so that the next to be swept comes first.
struct Place {
  std::uint64_t position = 0;
  Entry* entry = nullptr;
  std::size_t output = 0;

  Place() = default;
  Place(Entry* at, std::size_t index) : position(at->position), entry(at), output(index) {}
  explicit Place(const Edge& edge) : Place(edge.entry.get(), edge.output) {}
  bool operator<(const Place& other) const {
    if (position != other.position) return position > other.position;
    return entry != other.entry ? std::less<>()(entry, other.entry) : output < other.output;
  }
};

template <class Value>
using ByPlace = std::map<Place, Value, std::less<>, pool::Allocator<std::pair<const Place, Value>>>;
using Gradients = ByPlace<Tensor>;
using Places = std::set<Place, std::less<>, pool::Allocator<Place>>;

bool is_writable(const Tensor& gradient) { return gradient.is_sole_owner() && is_dense(gradient); }

void add_into(const Tensor& total, const Tensor& term) {
  map_into(total, {kernels::of(total.dtype()).binary[kernels::Binary::Add]}, total, term);
}

/// Addition hands one buffer to two inputs, so only a buffer that is ours alone is added to in place.
void accumulate(Tensor& total, Tensor term) {
  if (!total.defined()) {
    total = std::move(term);
  } else if (is_grad_enabled() || !(is_writable(total) || is_writable(term))) {
    total = total + term;
  } else {
    if (!is_writable(total)) std::swap(total, term);
    add_into(total, term);
  }
}

/// The gradients that wait for their entries. The first has a slot of its own, which spares a chain the tree.
class Pending {
 public:
  bool empty() const { return !first_gradient_.defined() && others_.empty(); }
  const Place& first() const { return first_gradient_.defined() ? first_place_ : others_.begin()->first; }

  Tensor take_first() {
    if (first_gradient_.defined()) return std::move(first_gradient_);
    return std::move(others_.extract(others_.begin()).mapped());
  }

  /// Undefined if nothing waits there.
  Tensor take(const Place& place) {
    if (!empty() && !(first() < place) && !(place < first())) return take_first();
    auto node = others_.extract(place);
    return node ? std::move(node.mapped()) : Tensor();
  }

  void add(const Place& place, Tensor gradient) {
    if (!place.entry->is_leaf() && (empty() || place < first())) {
      if (first_gradient_.defined()) others_.emplace_hint(others_.begin(), first_place_, std::move(first_gradient_));
      first_place_ = place;
      first_gradient_ = std::move(gradient);
    } else {
      accumulate(first_gradient_.defined() && !(first_place_ < place) ? first_gradient_ : others_[place],
                 std::move(gradient));
    }
  }

 private:
  Place first_place_;
  Tensor first_gradient_;
  Gradients others_;
};

/// The gradients of regions that wait for one place.
struct Parts {
  pool::Vector<Part> list;
  int64_t size = 0;  // roughly, in elements
};

class Sweep final : public BackwardStep {
 public:
  Sweep(bool retain_graph, bool create_graph) : retain_graph_(retain_graph), mode_(create_graph) {}

  void seed(const Tensor& output, const Tensor& upstream) {
    require(needs_gradient(output), "the tensor does not require a gradient: no input did, or recording was off");
    require(upstream.defined() || output.numel() == 1,
            "a tensor of shape {} needs an upstream gradient, or a sum or mean first", output.shape());
    require(!upstream.defined() || upstream.shape() == output.shape(),
            "the upstream gradient has the shape {}, and the tensor {}",
            upstream.defined() ? upstream.shape() : Shape(), output.shape());
    roots_.push_back(output.impl().edge);
    pending_.add(Place(roots_.back()), upstream.defined() ? upstream.to(output.dtype()) : ones_like(output));
  }

  /// Collects these inputs' gradients instead of filling `grad`s, and skips entries that lead to none.
  void restrict_to(const std::vector<Tensor>& inputs) {
    restricted_ = true;
    std::uint64_t lowest = UINT64_MAX;
    for (const Tensor& input : inputs) {
      lowest = std::min(lowest, wanted_.try_emplace(Place(input.impl().edge)).first->first.position);
    }
    Places reachable;
    for (const Edge& root : roots_) reachable.emplace(root.entry.get(), 0);
    for (const Place& place : reachable) {  // inputs sort after their users, so the loop meets them too
      for (const Edge& edge : place.entry->inputs()) {
        if (edge.entry && edge.entry->position > lowest) reachable.emplace(edge.entry.get(), 0);
      }
    }
    for (auto place = reachable.rbegin(); place != reachable.rend(); ++place) {
      if (std::ranges::any_of(place->entry->inputs(), [this](const Edge& edge) { return leads_on(edge); })) {
        useful_.insert(*place);
      }
    }
  }

  void run() {
    // Rules and hooks are code of their own, even if this sweep runs inside an op, a layer or a checkpoint.
    const Override outside_op(context.op, nullptr);
    const Override outside_layer(context.layer_caller, Location());
    const Override outside_checkpoint(keeper, nullptr);
    std::vector<std::function<void()>> afterwards;
    const Override own_list(context.after_backward, restricted_ ? nullptr : &afterwards);
    const Override unaudited(context.audit, nullptr);
    while (settle_parts(), !pending_.empty()) {
      entry_ = pending_.first().entry;
      entry_->prefetch_inputs();
      grads_.resize(entry_->outputs().size());
      while (!pending_.empty() && pending_.first().entry == entry_) {
        const size_t output = pending_.first().output;
        grads_[output] = pending_.take_first();
        finish(Place(entry_, output), grads_[output]);
      }
      if (!entry_->is_leaf() && (!restricted_ || useful_.contains(Place(entry_, 0)))) run_rule();
      grads_.clear();
    }
    for (const auto& work : afterwards) work();
  }

  const Tensor& gradient_of(const Tensor& input) { return wanted_.at(Place(input.impl().edge)); }

  void give_part(std::size_t input, const Part& part) {
    if (!needs(input)) return;
    if (context.observer != nullptr) notify_produced(part.gradient);
    add_part(Place(entry_->inputs()[input]), part);
  }

 private:
  /// Parts are added up once they outweigh the whole, so they cost neither more time nor much more memory than it.
  void add_part(const Place& place, const Part& part) {
    Parts& parts = parts_[place];
    parts.list.push_back(part);
    parts.size += part.gradient.numel() + 64;
    if (parts.size >= part.region.whole.numel()) add_up(place, parts_.extract(place).mapped());
  }

  void add_up(const Place& place, const Parts& parts) {
    Tensor total = with_parts(pending_.take(place), parts.list);
    pending_.add(place, std::move(total));
  }

  /// Adds up the parts whose turn has come. Those of x[i] in x[i][j] go straight on to x, unless someone looks.
  void settle_parts() {
    while (!parts_.empty() && (pending_.empty() || parts_.begin()->first < Place(pending_.first().entry, SIZE_MAX)))
        [[unlikely]] {
      const auto node = parts_.extract(parts_.begin());
      Entry& entry = *node.key().entry;
      const bool may_pass = entry.rule_type != nullptr && !entry.outputs()[0].watch && !wanted_.contains(node.key());
      Parts staying;
      for (Part& part : node.mapped().list) {
        if (may_pass && part.region.is_box() && entry.rule_type->locate(entry.rule(), part.region)) {
          add_part(Place(entry.inputs()[0]), part);
        } else if (const Tensor* const total = takes_parts(node.key()); total != nullptr && part.region.is_box()) {
          detail::add_into(*total, Part{part.region, copy_of(part.gradient)});  // it could be a view of the total
          total->mark_changed();
        } else {
          staying.list.push_back(std::move(part));
        }
      }
      if (!staying.list.empty()) add_up(node.key(), staying);
    }
  }

  /// The `grad` of a leaf, if it is there already and nobody needs to see this pass's gradient whole.
  const Tensor* takes_parts(const Place& place) const {
    const Watch* const watch = place.entry->outputs()[place.output].watch.get();
    const bool takes = place.entry->is_leaf() && fills(*watch) && watch->hooks.empty() && watch->grad.defined() &&
                       is_dense(watch->grad);
    return takes ? &watch->grad : nullptr;
  }

  /// A checkpoint's second run repeats any backward pass inside it.
  bool fills(const Watch& watch) const { return watch.keeps_grad && !restricted_ && context.recomputing == nullptr; }

  bool leads_on(const Edge& edge) const {
    if (!edge.entry) return false;
    return !restricted_ || wanted_.contains(Place(edge)) || useful_.contains(Place(edge.entry.get(), 0));
  }

  /// Called once an output's gradient is complete.
  void finish(const Place& place, Tensor& gradient) {
    if (Watch* watch = entry_->outputs()[place.output].watch.get()) {
      for (std::size_t i = 0; i < watch->hooks.size(); ++i) run_hook(*watch->hooks[i], gradient);
      if (fills(*watch)) add_to_grad(watch->grad, gradient);
    }
    if (restricted_ && wanted_.contains(place)) wanted_[place] = gradient;
  }

  static void run_hook(const Hook& registered, Tensor& gradient) {
    if (!registered) return;
    // The hook may change its gradient in place, or remove itself.
    if (!is_grad_enabled() && !is_writable(gradient)) gradient = copy_of(gradient);
    const Tensor replacement = Hook(registered)(gradient);
    if (!replacement.defined()) return;
    require(replacement.shape() == gradient.shape(), "a hook turned a gradient of shape {} into one of {}",
            gradient.shape(), replacement.shape());
    gradient = replacement.to(gradient.dtype());
  }

  void add_to_grad(Tensor& total, const Tensor& gradient) const {
    if (!total.defined()) {
      total = entry_->is_leaf() && is_writable(gradient) ? gradient.detach() : copy_of(gradient);
      return;
    }
    if (!is_dense(total)) total = copy_of(total);
    add_into(total, total.impl().storage.get() == gradient.impl().storage.get() ? copy_of(gradient) : gradient);
    total.mark_changed();
  }

  void run_rule() {
    const OpScope scope(entry_->name, entry_->where, true);
    require(entry_->rule_type != nullptr,
            "an earlier backward pass has freed this op's saved values; give that one {{.retain_graph = true}}");
    const Override running(context.running_entry, entry_);
    entry_->rule_type->run(entry_->rule(), *this);
    if (!retain_graph_) entry_->drop_rule();
  }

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
    if (gradient.shape() != wanted.shape) gradient = sum_to(gradient, wanted.shape);
    if (gradient.dtype() != wanted.dtype) gradient = gradient.to(wanted.dtype);
    if (context.observer != nullptr) notify_produced(gradient);
    pending_.add(Place(edge), std::move(gradient));
  }

  bool retain_graph_;
  GradModeGuard mode_;
  pool::Vector<Edge> roots_;  // they keep every reachable entry alive
  Pending pending_;
  ByPlace<Parts> parts_;
  Entry* entry_ = nullptr;
  pool::Vector<Tensor> grads_;  // of entry_'s results

  bool restricted_ = false;
  Gradients wanted_;
  Places useful_;
};

/// Names errors as an OpScope does, without counting the whole sweep as one op.
void check_as(const char* name, Location where, const auto& checks) {
  const Override unobserved(context.observer, nullptr);
  const OpScope scope(name, where);
  checks();
}

}  // namespace

void give_part(BackwardStep& step, std::size_t input, const Part& part) {
  static_cast<Sweep&>(step).give_part(input, part);
}

}  // namespace detail

void Tensor::backward(BackwardOptions options, Location where) const { backward(Tensor(), options, where); }

void Tensor::backward(const Tensor& upstream, BackwardOptions options, Location where) const {
  detail::Sweep sweep(options.retain_graph, false);
  detail::check_as("backward", where, [&] { sweep.seed(*this, upstream); });
  sweep.run();
}

std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const std::vector<Tensor>& upstream, GradOptions options, Location where) {
  detail::Sweep sweep(options.retain_graph.value_or(options.create_graph), options.create_graph);
  detail::check_as("grad", where, [&] {
    require(upstream.empty() || upstream.size() == outputs.size(), "{} outputs have {} upstream gradients",
            outputs.size(), upstream.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      require(inputs[i].requires_grad(), "input {} does not require a gradient", i);
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (options.allow_unused && !detail::needs_gradient(outputs[i])) continue;
      sweep.seed(outputs[i], upstream.empty() ? Tensor() : upstream[i]);
    }
  });
  sweep.restrict_to(inputs);
  sweep.run();

  std::vector<Tensor> gradients;
  detail::check_as("grad", where, [&] {
    for (const Tensor& input : inputs) {
      const Tensor& found = sweep.gradient_of(input);
      require(found.defined() || options.allow_unused,
              "the outputs do not depend on input {}; {{.allow_unused = true}} gives zeros for it", gradients.size());
      // Two inputs can be handed one buffer, and the caller may change either gradient in place.
      gradients.push_back(!found.defined() ? zeros_like(input) : detail::is_writable(found) ? found : found.clone());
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
