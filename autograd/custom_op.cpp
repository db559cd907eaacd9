#include <backtape/autograd/custom_op.h>
#include <backtape/autograd/dispatch.h>
#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/rule_audit.h>
#include <backtape/autograd/storage.h>

#include <set>

namespace backtape {
namespace {

using namespace detail;

/// Ties finished values, which follow the op's inputs, to a user's rule.
struct UserOp {
  kinds::Other kind;
  std::shared_ptr<const UserCall> call;
  pool::Vector<Ref<Wrapper>> wrappers{};

  Values run(Inputs inputs) const {
    Values results;
    for (const Tensor* value : inputs.last(call->results.size())) results.push_back(alias(*value));
    return results;
  }
  /// Called on the tape's copy.
  void keep(Inputs inputs, std::span<const Tensor> results) {
    if (!is_transforming()) return;
    for (const Tensor* x : inputs) wrappers.push_back(x->defined() ? x->impl().wrapper : Ref<Wrapper>());
    for (const Tensor& result : results) wrappers.push_back(result.impl().wrapper);
  }
  void backward(ReverseStep& step) const {
    RuleAudit audit(*call, wrappers, step);
    call->rule.run(call->rule.closure.get(), audit);
  }
};

/// A user's function, called on plain tensors.
struct UserForward {
  kinds::Constant kind;
  TensorFunction function;

  Tensor run(Inputs inputs) const {
    Tensors plain;
    for (const Tensor* x : inputs) plain.push_back(x->detach());
    return function(plain).detach();
  }
};

using UserBackward = std::function<Tensors(const Tensor&, const Tensors&, const Tensor&)>;

/// A backward function that reads raw memory is called on plain tensors, as the forward one is.
Tensors gradients_from(const char* name, const UserBackward& backward, BackwardStep& step, const Tensors& inputs,
                       const Tensor& result) {
  try {
    // It may change its gradient in place before it fails.
    return backward(is_hidden(step.grad()) ? step.grad().clone() : step.grad(), inputs, result);
  } catch (const UnreadableError&) {
    Tensors all = inputs;
    all.insert(all.end(), {result, step.grad()});
    Tensors gradients(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      const auto one = [backward, i](const Tensors& plain) {
        const Tensor gradient = backward(plain.back().clone(), {plain.begin(), plain.end() - 2}, plain.end()[-2]).at(i);
        return gradient.defined() ? gradient : zeros_like(plain[i]);
      };
      if (!step.needs(i)) continue;
      pool::Vector<const Tensor*> read = addresses_of(all);
      const Tensor gradient = dispatch(UserForward{name, one}, Inputs(read));
      read.insert(read.begin(), &gradient);
      gradients[i] = refusing_derivatives(name, read);
    }
    return gradients;
  }
}

}  // namespace

void detail::record_user_op(const char* name, std::span<Tensor> results, Inputs inputs, UserRule rule) {
  const auto call = std::allocate_shared<UserCall>(pool::Allocator<UserCall>());
  call->name = name;
  call->may_hold_slopes = rule.holds_data;
  call->rule = std::move(rule);
  for (const Tensor* x : inputs) {
    if (!x->defined()) continue;
    call->input_storages.push_back(x->impl().storage->id);
    call->detached_before = std::max(call->detached_before, x->impl().detached_at);
    if (context.audit != nullptr && is_tracked(*x)) context.audit->forgive();
  }
  // Each result gets elements that no input or other result has.
  std::set<std::uint64_t, std::less<>, pool::Allocator<std::uint64_t>> taken(call->input_storages.begin(),
                                                                             call->input_storages.end());
  pool::Vector<const Tensor*> all(inputs.begin(), inputs.end());
  for (Tensor& result : results) {
    const TensorImpl& impl = result.impl();
    call->may_hold_slopes &= !is_tracked(result) && impl.detached_at <= call->detached_before;
    call->results.push_back({impl.storage->id, impl.data, impl.shape, impl.strides});
    const bool is_shared = !taken.insert(impl.storage->id).second || impl.storage->original;
    result = is_shared ? result.detach().clone() : result.detach();
    result.impl().detached_at = 0;
    all.push_back(&result);
  }
  if (!is_transforming() || std::ranges::none_of(all, [](const Tensor* x) { return is_hidden(*x); })) {
    std::ranges::move(dispatch(UserOp{name, call}, Inputs(all)), results.begin());
  } else if (is_tracing() || std::ranges::any_of(inputs, [](const Tensor* x) { return is_tracked(*x); })) {
    std::ranges::move(apply_with_traced_rule(*call, all), results.begin());
  }
}

TensorFunction custom_op(const char* name, TensorFunction forward,
                         std::function<Tensors(const Tensor&, const Tensors&, const Tensor&)> backward,
                         Location where) {
  return [=, op = UserForward{name, std::move(forward)}, backward = std::move(backward)](const Tensors& inputs) {
    const OpScope scope(name, where);
    const auto addresses = addresses_of(inputs);
    Tensor result = dispatch(op, Inputs(addresses));
    std::vector<Saved> saved;
    for (const Tensor& x : inputs) saved.push_back(save(x));
    record_many(name, {&result, 1}, addresses, [name, backward, saved, y = save(result)](BackwardStep& step) {
      Tensors again;
      for (const Saved& x : saved) again.push_back(*x);
      const Tensors gradients = gradients_from(name, backward, step, again, *y);
      require(gradients.size() == saved.size(), "{} inputs got {} gradients", saved.size(), gradients.size());
      for (size_t i = 0; i < saved.size(); ++i) step.give(i, gradients[i]);
    });
    return result;
  };
}

TensorFunction custom_op(const char* name, TensorFunction forward,
                         std::function<Tensor(const Tensor&, const Tensor&, const Tensor&)> backward, Location where) {
  const auto for_all = [backward = std::move(backward)](const Tensor& grad, const Tensors& inputs,
                                                        const Tensor& result) {
    return Tensors{backward(grad, inputs[0], result)};
  };
  return custom_op(name, std::move(forward), for_all, where);
}

}  // namespace backtape
