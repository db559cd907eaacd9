#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/nn/family.h>
#include <backtape/nn/module.h>

#include <cxxabi.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

namespace backtape::nn {
namespace {

/// An Error that names its layer already.
struct LayerError : Error {
  using Error::Error;
};

std::string joined(const std::string& prefix, const std::string& name) {
  return prefix.empty() ? name : prefix + "." + name;
}

}  // namespace

Module::Module() : family_(std::make_shared<Family>()) {}
Module::~Module() = default;

Module::Module(Module&& other) noexcept
    : slots_(std::move(other.slots_)),
      children_(std::move(other.children_)),
      family_(other.family_),  // NOLINT(performance-move-constructor-init): the emptied module stays usable

      rebuild_(std::move(other.rebuild_)),
      training_(other.training_) {
  for (const auto& child : children_) child->parent_ = this;
}

void Module::require_new_name(std::string_view name) const {
  require(!name.empty() && name.find('.') == std::string_view::npos,
          "\"{}\" cannot name a part of a module: a name is not empty and has no dot", name);
  const bool taken = std::ranges::any_of(slots_, [&](const auto& slot) { return slot->name == name; }) ||
                     std::ranges::any_of(children_, [&](const auto& child) { return child->name_ == name; });
  require(!taken, "the module has a part named \"{}\" already", name);
}

Module& Module::adopt(std::string name, std::unique_ptr<Module> child) {
  require_new_name(name);
  child->parent_ = this;
  child->name_ = std::move(name);
  child->family_->parent = family_;
  return *children_.emplace_back(std::move(child));
}

void Module::adopt_twins(const Module& other) {
  for (const auto& child : other.children_) {
    std::unique_ptr<Module> twin = child->rebuilt();
    twin->rebuild_ = child->rebuild_;
    adopt(child->name_, std::move(twin));
  }
}

Tensor& Module::add_buffer(std::string name, const Tensor& initial) {
  require_new_name(name);
  const Tensor values = initial.defined() ? initial.detach() : initial;
  return slots_.emplace_back(std::make_unique<Slot>(Slot{std::move(name), values, false}))->tensor;
}

Tensor& Module::add_parameter(std::string name, const Tensor& initial) {
  Tensor& parameter = add_buffer(name, initial);
  slots_.back()->is_parameter = true;
  if (!initial.defined()) return parameter;
  // A leaf that has gradients already is shared. Anything else is copied, lest two train one buffer.
  const bool shared = initial.is_leaf() && initial.requires_grad();
  parameter = shared ? initial : detail::copy_of(initial).requires_grad_();
  if (!shared) watch_parameter(parameter, family_, std::move(name));
  return parameter;
}

std::vector<std::pair<std::string, const Module*>> Module::named_modules() const {
  std::vector<std::pair<std::string, const Module*>> found = {{"", this}};
  for (const auto& child : children_) {
    for (const auto& [name, module] : child->named_modules()) {
      found.emplace_back(name.empty() ? child->name_ : joined(child->name_, name), module);
    }
  }
  return found;
}

std::vector<std::pair<std::string, Module::Slot*>> Module::slots() const {
  std::vector<std::pair<std::string, Slot*>> found;
  for (const auto& [prefix, module] : named_modules()) {
    for (const auto& slot : module->slots_) {
      if (slot->tensor.defined()) found.emplace_back(joined(prefix, slot->name), slot.get());
    }
  }
  return found;
}

std::vector<std::pair<std::string, Tensor>> Module::named_parameters() const {
  family_->root().listed = true;
  std::vector<std::pair<std::string, Tensor>> found;
  std::set<const void*> met;
  for (const auto& [name, slot] : slots()) {
    if (slot->is_parameter && met.insert(&slot->tensor.impl()).second) found.emplace_back(name, slot->tensor);
  }
  return found;
}

std::vector<Tensor> Module::parameters() const {
  std::vector<Tensor> found;
  for (const auto& [name, parameter] : named_parameters()) found.push_back(parameter);
  return found;
}

StateDict Module::state_dict() const {
  family_->root().listed = true;
  StateDict state;
  for (const auto& [name, slot] : slots()) state[name] = slot->tensor.detach();
  return state;
}

void Module::load_state_dict(const StateDict& state, bool strict) {
  const StateDict own = state_dict();
  std::vector<std::string> faults;
  for (const auto& [name, tensor] : own) {
    const auto given = state.find(name);
    if (given == state.end()) {
      if (strict) faults.push_back(name + " is missing");
    } else if (given->second.shape() != tensor.shape()) {
      faults.push_back(fmt::format("{} has the shape {}, not {}", name, given->second.shape(), tensor.shape()));
    } else if (is_floating(given->second.dtype()) != is_floating(tensor.dtype())) {
      faults.push_back(fmt::format("{} is {}, not {}", name, given->second.dtype(), tensor.dtype()));
    }
  }
  for (const auto& [name, tensor] : state) {
    if (strict && !own.contains(name)) faults.push_back(name + " is not in the model");
  }
  require(faults.empty(), "the weights do not fit the model: {}", fmt::format("{}", fmt::join(faults, "; ")));
  for (const auto& [name, tensor] : own) {
    if (state.contains(name)) tensor.copy_(state.at(name).detach());
  }
}

void Module::to(DType type) {
  require(is_floating(type), "a module cannot be converted to {}", type);
  for (const auto& [name, slot] : slots()) {
    const Tensor& tensor = slot->tensor;
    if (!is_floating(tensor.dtype()) || tensor.dtype() == type) continue;
    const Tensor gradient = tensor.grad();
    detail::replace_data(tensor, tensor.detach().to(type));
    if (gradient.defined()) tensor.set_grad(gradient.to(type));
  }
}

void Module::train(bool training) {
  training_ = training;
  for (const auto& child : children_) child->train(training);
}

void Module::requires_grad_(bool wanted) {
  for (const auto& [name, slot] : slots()) {
    if (slot->is_parameter) slot->tensor.requires_grad_(wanted);
  }
}

void Module::zero_grad() {
  for (const auto& slot : slots_) {
    if (slot->tensor.defined()) slot->tensor.set_grad({});
  }
  for (const auto& child : children_) child->zero_grad();
}

std::string Module::path() const { return parent_ == nullptr ? "" : joined(parent_->path(), name_); }

std::string Module::describe() const {
  const std::unique_ptr<char, void (*)(void*)> full(
      abi::__cxa_demangle(typeid(*this).name(), nullptr, nullptr, nullptr), std::free);
  std::string_view type = full ? full.get() : "Module";
  type = type.substr(0, type.find('<'));
  return fmt::format("{}({})", type.substr(type.rfind(':') + 1), settings());
}

void Module::rethrow_with_path(const Error& error) const {
  if (dynamic_cast<const LayerError*>(&error) != nullptr || typeid(error) != typeid(Error)) throw;
  throw LayerError(
      fmt::format("in {}{}: {}", parent_ == nullptr ? "" : "layer " + path() + ", ", describe(), error.what()));
}

std::unique_ptr<Module> Module::rebuilt() const {
  require(rebuild_ != nullptr,
          "clone: cannot make another {}; derive it from nn::Layer<Self>, and pass its constructor's "
          "arguments on",
          describe());
  return rebuild_();
}

void copy_state(Module& to, const Module& from) {
  const auto outline = [](const Module& module) {
    std::vector<std::string> lines;
    for (const auto& [name, part] : module.named_modules()) lines.push_back(name + " " + part->describe());
    for (const auto& [name, slot] : module.slots()) lines.push_back(fmt::format("{} {}", name, slot->tensor.shape()));
    lines.emplace_back("nothing more");
    return lines;
  };
  const auto [ours, theirs] = std::pair(outline(to), outline(from));
  if (const auto [a, b] = std::ranges::mismatch(ours, theirs); a != ours.end()) {
    fail("clone: the original has {} where the copy has {}", *b, *a);
  }
  std::map<const void*, Tensor> twins;
  const auto sources = from.slots();
  for (auto source = sources.begin(); const auto& [name, slot] : to.slots()) {
    const Tensor& original = (source++)->second->tensor;
    const auto [twin, is_new] = twins.try_emplace(&original.impl(), slot->tensor);
    slot->tensor = twin->second;
    if (!is_new) continue;
    detail::replace_data(slot->tensor, detail::copy_of(original));
    slot->tensor.requires_grad_(original.requires_grad());
  }
  const auto originals = from.named_modules();
  for (auto original = originals.begin(); const auto& [name, part] : to.named_modules()) {
    const_cast<Module*>(part)->training_ = (original++)->second->training_;
  }
  to.family_->root().listed = true;
}

std::unique_ptr<Module> clone_of(const Module& original, const Module::Rebuild& rebuild) {
  const detail::Override undisturbed(default_generator(), default_generator());
  std::unique_ptr<Module> copy = rebuild ? rebuild() : original.rebuilt();
  copy_state(*copy, original);
  return copy;
}

}  // namespace backtape::nn
