// Changing a model once it is built: replaced children and forward hooks.

#include <backtape/nn/ownership.h>

#include <algorithm>

namespace backtape::nn {

Module& Module::find_submodule(const std::string& path) {
  if (path.empty()) return *this;
  const std::string name = path.substr(0, path.find('.'));
  const auto child = std::ranges::find_if(children_, [&](const auto& one) { return one->name_ == name; });
  if (child == children_.end()) fail("there is no module {} in {}; summary() lists the paths", name, describe());
  return (*child)->find_submodule(path.substr(std::min(name.size() + 1, path.size())));
}

void Module::require_other_type_fits(const Module& child) const {
  // References to the old child remain. Only the loss of its weights makes a call of its `forward` fail.
  require(child.is_layer_ && !child.is_emptied_ && !child.slots().empty(),
          "replace: outside a Sequential, another type can replace only a layer that has weights, and {} is {}",
          child.path(), child.is_emptied_ ? "moved from; pass on its clone() instead" : child.describe());
}

void Module::retire_slots(Module& keeper, const Tensor& successor) {
  for (const auto& slot : slots_) {
    static_cast<Tensor&>(slot->tensor) = Tensor();
    slot->successor = successor;
    keeper.replaced_slots_.push_back(slot);
  }
  for (const auto& child : children_) child->retire_slots(keeper, successor);
}

Module& Module::give_way_to(std::unique_ptr<Module> fresh) {
  require(parent_ != nullptr, "replace: the path must name a module below this one");
  Module& parent = *parent_;
  const Module& incoming = *fresh;
  const bool is_same_type = typeid(*this) == typeid(incoming);
  if (!is_same_type) {
    require(fresh->call_ != nullptr, "replace: {} does not take one tensor to one tensor", fresh->describe());
    parent.require_other_type_fits(*this);
  }
  const Tensors parameters = incoming.parameters();
  const auto trained = std::ranges::find_if(parameters, &Tensor::requires_grad);
  retire_slots(parent, trained != parameters.end() ? *trained : Tensor());
  if (fresh->is_training() != is_training()) fresh->train(is_training());
  revise_structure();

  auto& place = *std::ranges::find(parent.children_, this, &std::unique_ptr<Module>::get);
  std::string name = name_;
  const auto [call, move_into] = std::pair(fresh->call_, fresh->move_into_);
  if (is_same_type) {
    move_into(*this, *fresh);
  } else {
    successor_ = fresh.get();
    parent.replaced_.push_back(std::exchange(place, std::move(fresh)));
  }
  remove_root(*place);
  place->parent_ = &parent;
  place->name_ = std::move(name);
  place->call_ = call;
  place->move_into_ = move_into;
  return *place;
}

HookHandle Module::add_forward_hook(ForwardHook hook) {
  require(is_layer_ || call_ != nullptr, "a hook on {} would never run; derive it from nn::Layer", describe());
  std::erase_if(forward_hooks_, [](const auto& other) { return !*other; });
  revise(revision_);
  const std::shared_ptr<void> on_removal(nullptr, [revision = revision_](void* /*nothing*/) { revise(revision); });
  const auto call = [hook = std::move(hook), on_removal](const Tensor& input, const Tensor& output) {
    return hook(input, output);
  };
  return HookHandle(forward_hooks_.emplace_back(std::make_shared<ForwardHook>(call)));
}

Tensor Module::run_hooks(const Tensor& input, Tensor output) const {
  const CallerGuard users_code({});
  for (const auto& hook : std::vector(forward_hooks_)) {  // a hook may add others, or remove itself
    if (const Tensor other = *hook ? ForwardHook(*hook)(input, output) : Tensor(); other.defined()) output = other;
  }
  return output;
}

void Module::require_plain_call() const {
  require(
      successor_ == nullptr && std::ranges::none_of(forward_hooks_, [](const auto& hook) { return *hook != nullptr; }),
      "{}",
      successor_ != nullptr ? "it was replaced by another type, which takes one tensor and gives one"
                            : "its forward hooks need a call from a tensor to a tensor");
}

}  // namespace backtape::nn
