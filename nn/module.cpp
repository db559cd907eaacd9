#include <backtape/autograd/ops.h>
#include <backtape/nn/module.h>
#include <backtape/nn/ownership.h>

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

std::string short_name(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> full(abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr),
                                                    std::free);
  std::string_view name = full ? full.get() : "Module";
  name = name.substr(0, name.find('<'));
  return std::string(name.substr(name.rfind(':') + 1));
}

/// Files hold a tied tensor under any of its names, and batch norm's count as a float or not at all.
StateDict completed(StateDict state, const StateDict& own, std::vector<std::string>& faults) {
  std::map<const void*, std::vector<std::string>> by_memory;
  for (const auto& [name, tensor] : own) {
    if (tensor.numel() > 0) by_memory[tensor.data_ptr()].push_back(name);
    if (!name.ends_with("num_batches_tracked") || is_floating(tensor.dtype())) continue;
    const std::string mean = name.substr(0, name.rfind('.') + 1) + "running_mean";
    if (state.contains(name) || state.contains(mean))
      state[name] = state.contains(name) ? state[name].detach().to(tensor.dtype()) : tensor.clone();
  }
  for (const auto& [memory, names] : by_memory) {
    const auto given = std::ranges::find_if(names, [&](const std::string& name) { return state.contains(name); });
    if (given == names.end()) continue;
    const Tensor& tensor = own.at(*given);
    const Tensor values = state[*given];
    for (const std::string& name : names) {
      const bool is_tied = own.at(name).shape() == tensor.shape() && own.at(name).strides() == tensor.strides();
      if (name == *given || !is_tied || state.try_emplace(name, values).second) continue;
      const Tensor& other = state[name];
      if (other.shape() == values.shape() && !all(other == values || (isnan(other) && isnan(values))).item<bool>())
        faults.push_back(fmt::format("{} and {} are one tensor in the model, but differ here", *given, name));
    }
  }
  return state;
}

std::atomic<std::uint64_t> modules_made = 0;

}  // namespace

Module::Module() : birth_(++modules_made) { add_root(*this, birth_), revise(revision_); }

void Module::revise(const Watched& revision) {
  static std::atomic<int64_t> revisions = 0;
  revision.set(static_cast<double>(++revisions));
}

void Module::revise_structure() const {
  for (const Module* module = this; module != nullptr; module = module->parent_) revise(module->revision_);
}

Module::~Module() {
  revise(revision_);
  if (parent_ == nullptr) remove_root(*this);
}

Module::Module(Module&& other) noexcept
    : names_(std::move(other.names_)),
      slots_(std::move(other.slots_)),
      children_(std::move(other.children_)),
      replaced_(std::move(other.replaced_)),
      replaced_slots_(std::move(other.replaced_slots_)),
      forward_hooks_(std::move(other.forward_hooks_)),
      rebuild_(std::move(other.rebuild_)),
      is_layer_(other.is_layer_),
      training_(other.training_),
      revision_(other.revision_),
      birth_(other.birth_) {
  add_root(*this, birth_);
  revise(revision_);
  other.is_emptied_ = !names_.empty();
  for (const auto& slot : slots_) slot->module = this;
  for (const auto& child : children_) child->parent_ = this;
  for (const auto& child : replaced_) child->parent_ = this;
}

void Module::take_name(const std::string& name) {
  require(!name.empty() && name.find('.') == std::string_view::npos,
          "\"{}\" cannot name a part of a module: a name is not empty and has no dot", name);
  require(names_.insert(name).second, "the module has a part named \"{}\" already", name);
  revise_structure();
}

Module& Module::adopt(std::string name, std::unique_ptr<Module> child) {
  take_name(name);
  remove_root(*child);
  child->parent_ = this;
  child->name_ = std::move(name);
  return *children_.emplace_back(std::move(child));
}

void Module::adopt_twins(const Module& other) {
  for (const auto& child : other.children_) adopt(child->name_, child->rebuilt_twin());
}

std::unique_ptr<Module> Module::rebuilt_twin() const {
  std::unique_ptr<Module> twin = rebuilt();
  twin->rebuild_ = rebuild_;
  twin->call_ = call_;
  twin->move_into_ = move_into_;
  return twin;
}

Registered& Module::add_buffer(std::string name, const Tensor& initial) {
  take_name(name);
  Slot& slot = *slots_.emplace_back(std::make_shared<Slot>());
  slot.name = std::move(name);
  slot.module = this;
  if (initial.defined()) slot.tensor = initial.detach();
  return slot.tensor;
}

Registered& Module::add_parameter(std::string name, const Tensor& initial) {
  Registered& parameter = add_buffer(std::move(name), initial);
  slots_.back()->is_parameter = true;
  if (!initial.defined()) return parameter;
  // A leaf that has gradients already is shared. Anything else is copied, lest two train one buffer.
  const bool shared = initial.is_leaf() && initial.requires_grad();
  parameter = shared ? initial : initial.detach().clone().requires_grad_();
  note_slot(slots_.back());
  return parameter;
}

std::vector<std::pair<std::string, const Module*>> Module::named_modules() const {
  std::vector<std::pair<std::string, const Module*>> found = {{"", this}};
  for (const auto& child : children_) {
    if (child->is_emptied_)
      fail("the module {} was moved out of its model; to share a layer, call it twice", child->path());
    for (const auto& [name, module] : child->named_modules()) {
      found.emplace_back(name.empty() ? child->name_ : joined(child->name_, name), module);
    }
  }
  return found;
}

std::vector<std::pair<std::string, std::shared_ptr<internal::Slot>>> Module::slots() const {
  std::vector<std::pair<std::string, std::shared_ptr<Slot>>> found;
  for (const auto& [prefix, module] : named_modules()) {
    for (const auto& slot : module->slots_) {
      if (slot->tensor.defined()) found.emplace_back(joined(prefix, slot->name), slot);
    }
  }
  return found;
}

std::vector<std::string> state_names(const Tensors& tensors) {
  std::set<const Module*> models;
  std::map<const void*, std::string> known;
  for (const Tensor& tensor : tensors) {
    for (const auto& holder : slots_of(tensor)) {
      const Module* model = holder.lock()->module;
      while (model->parent_ != nullptr) model = model->parent_;
      if (!models.insert(model).second) continue;
      for (const auto& [name, slot] : model->slots()) known.try_emplace(slot->tensor.id(), name);
    }
  }
  std::vector<std::string> names;
  for (const Tensor& tensor : tensors) names.push_back(known[tensor.id()]);
  return names;
}

void Module::watch_unregistered(const std::set<const void*>& listed) const {
  const void* const start = dynamic_cast<const void*>(this);
  const std::span object(static_cast<const std::byte*>(start), &end_of_members);
  for (const Module* stray : roots_held_by(object, *this, birth_)) {
    for (const auto& [name, slot] : stray->slots()) {
      if (!slot->is_parameter || listed.contains(slot->tensor.id())) continue;
      refuse_unless_claimed(
          slot->tensor,
          fmt::format(
              "the {} of {} gets a gradient, but is not part of any model that is trained: {} holds that layer "
              "without having registered it. Write `Linear& fc = add(\"fc\", Linear(...))`, use a ModuleList for "
              "several, or freeze it with requires_grad_(false)",
              name, stray->describe(), describe()));
    }
  }
  for (const auto& child : children_) child->watch_unregistered(listed);
}

std::vector<std::pair<std::string, Tensor>> Module::named_parameters() const {
  std::vector<std::pair<std::string, Tensor>> found;
  std::set<const void*> met;
  for (const auto& [name, slot] : slots()) {
    if (!slot->is_parameter) continue;
    note_slot(slot);
    const Tensor& parameter = slot->tensor;
    if (met.insert(parameter.id()).second) found.emplace_back(name, parameter);
  }
  watch_unregistered(met);
  return found;
}

std::vector<Tensor> Module::parameters() const {
  std::vector<Tensor> found;
  for (const auto& [name, parameter] : named_parameters()) found.push_back(parameter);
  return found;
}

StateDict Module::state_dict() const {
  StateDict state;
  for (const auto& [name, slot] : slots()) state[name] = slot->tensor.detach();
  return state;
}

IncompatibleKeys Module::load_state_dict(const StateDict& state, bool strict) {
  for (const auto& [name, module] : named_modules()) {
    const_cast<Module*>(module)->prepare_for(state, name.empty() ? name : name + ".");
  }
  IncompatibleKeys skipped;
  const StateDict own = state_dict();
  std::vector<std::string> faults;
  const StateDict values = completed(state, own, faults);
  for (const auto& [name, tensor] : own) {
    const auto given = values.find(name);
    if (given == values.end()) {
      skipped.missing_keys.push_back(name);
      if (strict) faults.push_back(name + " is missing");
    } else if (given->second.shape() != tensor.shape()) {
      faults.push_back(fmt::format("{} has the shape {}, not {}", name, given->second.shape(), tensor.shape()));
    } else if (is_floating(given->second.dtype()) != is_floating(tensor.dtype())) {
      faults.push_back(fmt::format("{} is {}, not {}", name, given->second.dtype(), tensor.dtype()));
    }
  }
  for (const auto& [name, tensor] : values) {
    if (own.contains(name)) continue;
    skipped.unexpected_keys.push_back(name);
    if (strict) faults.push_back(name + " is not in the model");
  }
  require(faults.empty(), "the weights do not fit the model: {}", fmt::format("{}", fmt::join(faults, "; ")));
  for (const auto& [name, tensor] : own) {
    if (values.contains(name)) tensor.copy_(values.at(name).detach());
  }
  return skipped;
}

void Module::to(DType type) {
  require(is_floating(type), "a module cannot be converted to {}", type);
  for (const auto& [name, slot] : slots()) {
    const Tensor& tensor = slot->tensor;
    if (!is_floating(tensor.dtype()) || tensor.dtype() == type) continue;
    const Tensor gradient = tensor.grad();
    tensor.set_data(tensor.detach().to(type));
    if (gradient.defined()) tensor.set_grad(gradient.to(type));
  }
}

void Module::train(bool training) {
  training_.set(static_cast<double>(training));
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

std::string Module::describe() const { return fmt::format("{}({})", short_name(typeid(*this)), settings()); }

void Module::refuse_subclass(const std::type_info& base) const {
  fail(
      "{0} derives from {1}, so model(x) would run the forward of {1}. Call model.forward(x), or derive {0} from "
      "nn::Layer<{0}> and add a {1} to it",
      short_name(typeid(*this)), short_name(base));
}

void Module::rethrow_with_path(const Error& error) const {
  if (dynamic_cast<const LayerError*>(&error) != nullptr || typeid(error) != typeid(Error)) throw;
  throw LayerError(
      fmt::format("in {}{}: {}", parent_ == nullptr ? "" : "layer " + path() + ", ", describe(), error.what()));
}

std::unique_ptr<Module> Module::rebuilt() const {
  require(rebuild_ != nullptr,
          "clone: cannot make another {}; derive it from nn::Layer<Self>, and pass all its constructor's "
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
  const auto sources = from.slots();
  std::set<const void*> in_use;
  for (const auto& [name, slot] : sources) in_use.insert(slot->tensor.id());
  std::map<const void*, Tensor> twins;
  for (auto source = sources.begin(); const auto& [name, slot] : to.slots()) {
    const Tensor& original = (source++)->second->tensor;
    Tensor& copy = slot->tensor;
    Tensor& twin = twins[original.id()];
    if (!twin.defined()) {
      // The copy keeps its handle, which an optimizer may hold, unless it shares that where the original does not.
      twin = copy.is_leaf() && in_use.insert(copy.id()).second ? copy : copy.detach();
      twin.set_data(original.detach().clone());
      // A frozen parameter was thawed once, which lets an optimizer take it.
      if (slot->is_parameter && is_floating(twin.dtype())) twin.requires_grad_();
      twin.requires_grad_(original.requires_grad() && original.is_leaf());
    }
    copy = twin;
  }
  const auto originals = from.named_modules();
  for (auto original = originals.begin(); const auto& [name, part] : to.named_modules()) {
    const_cast<Module*>(part)->forward_hooks_ = original->second->forward_hooks_;
    const_cast<Module*>(part)->training_.set((original++)->second->training_.get());
    Module::revise(part->revision_);
  }
}

std::unique_ptr<Module> clone_of(const Module& original, const Module::Rebuild& rebuild) {
  const Generator before = default_generator();
  std::unique_ptr<Module> copy = rebuild ? rebuild() : original.rebuilt();
  for (const auto& [path, part] : original.named_modules()) {
    if (part->move_into_ != nullptr && !path.empty()) copy->find_submodule(path).give_way_to(part->rebuilt_twin());
  }
  default_generator() = before;
  copy_state(*copy, original);
  return copy;
}

}  // namespace backtape::nn
