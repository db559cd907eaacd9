#pragma once

#include <backtape/autograd/tensor.h>
#include <backtape/autograd/transforms/watched.h>
#include <backtape/data/safetensors.h>

#include <set>
#include <string_view>
#include <typeinfo>

namespace backtape::nn {
class Module;
}

namespace backtape::nn::internal {

/// Converts to any type that is not a Base.
template <class Base>
struct AnyArgument {
  template <class T>
    requires(!std::is_base_of_v<Base, T>)
  operator T() const;
};

/// A parameter or buffer, under its name.
struct Slot {
  bool holds(const Tensor& other) const { return tensor.defined() && tensor.id() == other.id(); }

  std::string name;
  Registered tensor;
  const Module* module = nullptr;
  bool is_parameter = false;
  Tensor successor;  // once its module is replaced, a parameter of the new one
};

/// As a virtual base, it lies behind all the members of any class that derives from Module.
struct ModuleEnd {
  std::byte end_of_members{};
};

}  // namespace backtape::nn::internal

namespace backtape::nn {

/// Parameters and buffers by their PyTorch names, such as "fc1.weight".
using StateDict = data::NamedTensors;

/// The names that a load which is not strict has skipped.
struct IncompatibleKeys {
  std::vector<std::string> missing_keys;     ///< In the model alone.
  std::vector<std::string> unexpected_keys;  ///< In the state alone.
};

/// A module that can be made again without arguments: it has no constructor that takes any.
template <class M>
concept HasNoSettings = std::default_initializable<M> && !std::constructible_from<M, internal::AnyArgument<Module>>;

/// The base of every model and layer. It owns named parameters, buffers and child modules; `forward`
/// is yours to write, with any arguments and any result. A module moves, but is never copied.
class Module : protected virtual internal::ModuleEnd {
 public:
  Module();
  Module(Module&& other) noexcept;
  Module& operator=(Module&&) = delete;
  virtual ~Module();

  /// Every parameter here and below, a shared one once, in the order of registration.
  std::vector<Tensor> parameters() const;
  std::vector<std::pair<std::string, Tensor>> named_parameters() const;
  /// This module, named "", and all below it.
  std::vector<std::pair<std::string, const Module*>> named_modules() const;

  /// Parameters and buffers, detached. They share the module's memory, as in PyTorch.
  StateDict state_dict() const;
  /// Copies values in, converting between float types. If a tensor is misshapen or, when `strict`,
  /// missing or extra, it changes nothing and throws an error that names them all. A tied tensor needs only one of
  /// its names.
  IncompatibleKeys load_state_dict(const StateDict& state, bool strict = true);

  /// Converts float parameters and buffers. Optimizers that hold them keep working.
  void to(DType type);
  /// Switches dropout and batch norm, here and below.
  void train(bool training = true);
  void eval() { train(false); }
  bool is_training() const { return revision(), training_.get() != 0; }
  /// Freezes or thaws every parameter.
  void requires_grad_(bool wanted = true);
  void zero_grad();

  /// The module at a path such as "blocks.0.fc1", as its own type.
  template <class M = Module>
  M& get_submodule(const std::string& path) {
    auto* const found = dynamic_cast<M*>(&find_submodule(path));
    if (found == nullptr) fail("get_submodule: {} is {}", path, find_submodule(path).describe());
    return *found;
  }
  /// Puts another module at a path, and returns it. If it has the old one's type, references to that now name it.
  /// Otherwise it must take one tensor to one tensor, and calls of the old one, as in `fc(x)`, go to it.
  template <std::derived_from<Module> M>
  M& replace(const std::string& path, M module) {
    std::unique_ptr<M> fresh = moved_to_heap(std::move(module));
    if constexpr (requires(const Input& x) { Tensor(fresh->forward(x)); }) make_callable(*fresh);
    fresh->Module::move_into_ = [](Module& place, Module& from) noexcept {
      M* const old = static_cast<M*>(&place);
      std::destroy_at(old);
      std::construct_at(old, static_cast<M&&>(from));
    };
    return static_cast<M&>(find_submodule(path).give_way_to(std::move(fresh)));
  }
  /// Calls `hook(input, output)` after each `layer(input, ...)`. If it returns a Tensor, that becomes the output.
  template <std::invocable<const Tensor&, const Tensor&> Function>
  HookHandle register_forward_hook(Function hook) {
    // Each call holds the one function, which may keep state, or remove itself.
    return add_forward_hook(
        [shared = std::make_shared<Function>(std::move(hook))](const Tensor& x, const Tensor& y) -> Tensor {
          if constexpr (std::is_void_v<decltype((*shared)(x, y))>) {
            return (*shared)(x, y), Tensor();
          } else {
            return (*shared)(x, y);
          }
        });
  }

  /// A number that no other module has, and that changes with its children and hooks. `compile` keeps programs by it.
  int64_t revision() const { return static_cast<int64_t>(revision_.get()); }
  /// The names that lead here from the outermost module, such as "blocks.0.fc1".
  std::string path() const;
  /// The type's name, and the settings: "Linear(784, 32)".
  std::string describe() const;

 protected:
  /// Takes a child over, and returns it.
  template <std::derived_from<Module> M>
  M& add(std::string name, M child) {
    return static_cast<M&>(adopt(std::move(name), moved_to_heap(std::move(child))));
  }
  /// Registers a tensor to train, or one that is only saved. Keep the result as a `Tensor&`, and assign to it to
  /// share another's.
  Registered& add_parameter(std::string name, const Tensor& initial);
  Registered& add_buffer(std::string name, const Tensor& initial);

  /// What `describe` shows in brackets.
  virtual std::string settings() const { return {}; }

  /// Called before a state is loaded, whose names for this module start with `prefix`.
  virtual void prepare_for(const StateDict& /*state*/, const std::string& /*prefix*/) {}

  // For Layer and the containers.
  using Rebuild = std::function<std::unique_ptr<Module>()>;
  void set_rebuild(Rebuild rebuild) { rebuild_ = std::move(rebuild); }
  /// A module with the same structure and fresh values.
  virtual std::unique_ptr<Module> rebuilt() const;
  Module& adopt(std::string name, std::unique_ptr<Module> child);
  /// Adds a rebuilt twin of each of the other's children.
  void adopt_twins(const Module& other);
  const std::vector<std::unique_ptr<Module>>& children() const { return revision(), children_; }
  /// Lets `call_child` run a child whose type is forgotten.
  template <class M>
  static void make_callable(M& child) {
    child.Module::call_ = [](Module& self, const Input& x) -> Tensor {
      constexpr bool kIsSubclass = requires { requires !std::same_as<typename M::Called, M>; };
      if constexpr (std::invocable<M&, const Input&> && !kIsSubclass) {
        return static_cast<M&>(self)(x);
      } else {
        return self.run_hooks(x, static_cast<M&>(self).forward(x));
      }
    };
  }
  static Tensor call_child(Module& module, const Input& x) {
    module.revision();  // a compiled function depends on what is checked here
    return module.successor_ != nullptr ? call_child(*module.successor_, x) : module.call_(module, x);
  }
  /// The same, for a value that the child may overwrite.
  static Tensor donate_to_child(Module& module, Tensor&& x, Location where) {
    module.revision();
    const ElementwiseOp op =
        module.successor_ == nullptr && module.forward_hooks_.empty() ? module.elementwise_op() : nullptr;
    return op != nullptr ? op({std::move(x), where}) : call_child(module, {x, where});
  }
  /// The op that is all that an activation does.
  using ElementwiseOp = Tensor (*)(const DonatableInput&);
  virtual ElementwiseOp elementwise_op() const { return nullptr; }
  /// Throws unless a module of another type can take the child's place.
  virtual void require_other_type_fits(const Module& child) const;

 private:
  template <class Self, bool kBuiltIn>
  friend class Layer;
  using ForwardHook = std::function<Tensor(const Tensor& input, const Tensor& output)>;

  template <class M>
  static std::unique_ptr<M> moved_to_heap(M module) {
    auto on_heap = std::make_unique<M>(std::move(module));
    if constexpr (HasNoSettings<M>) {
      if (!on_heap->Module::rebuild_) on_heap->Module::rebuild_ = [] { return std::make_unique<M>(); };
    }
    return on_heap;
  }
  std::unique_ptr<Module> rebuilt_twin() const;
  Module& find_submodule(const std::string& path);
  Module& give_way_to(std::unique_ptr<Module> fresh);
  void retire_slots(Module& keeper, const Tensor& successor);
  HookHandle add_forward_hook(ForwardHook hook);
  Tensor run_hooks(const Tensor& input, Tensor output) const;
  /// Throws if the module has hooks or was replaced.
  void require_plain_call() const;
  /// Rethrows the Error that is being handled, with the path of the innermost layer.
  [[noreturn]] void rethrow_with_path(const Error& error) const;
  [[noreturn]] void refuse_subclass(const std::type_info& base) const;

  friend std::vector<std::string> state_names(const Tensors& tensors);
  friend void copy_state(Module& to, const Module& from);
  friend std::unique_ptr<Module> clone_of(const Module& original, const Rebuild& rebuild);

  using Slot = internal::Slot;
  /// The defined parameters and buffers here and below, with their full names.
  std::vector<std::pair<std::string, std::shared_ptr<Slot>>> slots() const;
  static void revise(const Watched& revision);
  /// Of this module and all above it.
  void revise_structure() const;
  void take_name(const std::string& name);
  /// Makes backward throw if it reaches a layer that this module holds, and never registered.
  void watch_unregistered(const std::set<const void*>& listed) const;

  Module* parent_ = nullptr;
  std::string name_;
  std::set<std::string> names_;
  std::vector<std::shared_ptr<Slot>> slots_;
  std::vector<std::unique_ptr<Module>> children_;
  std::vector<std::unique_ptr<Module>> replaced_;  // former children, to which references may remain
  std::vector<std::shared_ptr<Slot>> replaced_slots_;
  std::vector<std::shared_ptr<ForwardHook>> forward_hooks_;
  Rebuild rebuild_;
  Tensor (*call_)(Module& self, const Input& x) = nullptr;
  void (*move_into_)(Module& place, Module& from) = nullptr;  // set in a module that has replaced another
  Module* successor_ = nullptr;                               // of another type, which has replaced this one
  bool is_layer_ = false;
  Watched training_{1};
  Watched revision_;
  bool is_emptied_ = false;  // by a move
  std::uint64_t birth_;
};

/// The state name of each tensor, in a model that holds a parameter among them, or else nothing.
std::vector<std::string> state_names(const Tensors& tensors);

/// Gives `to` the values, types, modes and frozen and shared parameters of a module of the same structure.
void copy_state(Module& to, const Module& from);
/// Runs `rebuild`, or else the original's own, and `copy_state`. It draws no random numbers.
std::unique_ptr<Module> clone_of(const Module& original, const std::function<std::unique_ptr<Module>()>& rebuild = {});

/// A deep copy of any module: `M(arguments...)`, given the original's state.
template <std::derived_from<Module> M, class... Args>
M clone(const M& original, const Args&... arguments) {
  if constexpr (sizeof...(Args) == 0 && requires { original.clone(); }) {
    return original.clone();
  } else {
    static_assert(sizeof...(Args) > 0 || HasNoSettings<M>, "give clone the constructor's arguments too");
    return std::move(static_cast<M&>(*clone_of(original, [&] { return std::make_unique<M>(arguments...); })));
  }
}

/// A table of the modules with their parameters' shapes and counts, and the totals.
std::string summary(const Module& model);

}  // namespace backtape::nn
