#pragma once

#include <backtape/nn/module.h>

#include <tuple>

// For the constructors and destructors of classes between Module and a layer. Inlined, GCC's would name tables that
// are private to it, and so would not link with code from Clang.
#ifdef __clang__
#define BACKTAPE_OUT_OF_LINE
#else
#define BACKTAPE_OUT_OF_LINE [[gnu::noipa]]
#endif
// NOLINTBEGIN(bugprone-macro-parentheses)
#define BACKTAPE_LAYER_BASE(Name)                       \
  BACKTAPE_OUT_OF_LINE Name(Name&&) noexcept = default; \
  BACKTAPE_OUT_OF_LINE ~Name() override = default;
// NOLINTEND(bugprone-macro-parentheses)

namespace backtape::nn {
namespace internal {

template <class... Args>
inline constexpr bool starts_with_tensor = false;
template <class First, class... Rest>
inline constexpr bool starts_with_tensor<First, Rest...> = std::is_base_of_v<Tensor, std::remove_cvref_t<First>>;

/// An argument of `forward`. A tensor gets a handle of its own, since it may be a member that `forward` assigns to.
template <bool kHolds, class T>
decltype(auto) held(T&& argument) {
  if constexpr (kHolds && std::is_lvalue_reference_v<T> && std::same_as<std::remove_cvref_t<T>, Tensor>) {
    return Tensor(argument);
  } else {
    return std::forward<T>(argument);
  }
}

/// Whether `forward` takes such a handle in one place. It does not where it has a `Tensor&`, to assign to.
template <class M, std::size_t kPlace, class Places, class... Args>
inline constexpr bool takes_held = false;
template <class M, std::size_t kPlace, std::size_t... kEach, class... Args>
inline constexpr bool takes_held<M, kPlace, std::index_sequence<kEach...>, Args...> =
    requires(M& module) { module.forward(held < kEach == kPlace > (std::declval<Args>())...); };

}  // namespace internal

/// A Module that knows its own type, and so has `model(x)` for `model.forward(x)`, and `clone()`.
/// Pass all your constructor's arguments on to it: `Block(int width) : Layer(width)`.
template <class Self, bool kBuiltIn = false>
class Layer : public Module {
 public:
  /// The type whose `forward` runs. A class that derives from that one must call its own by name.
  using Called = Self;

  template <class... Rest>
  decltype(auto) operator()(const Input& x, Rest&&... rest) {
    // A built-in layer's ops are blamed on the line that called it.
    const CallerGuard caller(kBuiltIn ? x.where : Location());
    if constexpr (kBuiltIn) {
      return run(x, std::forward<Rest>(rest)...);
    } else {
      // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): forward may assign to the variable that x names
      const Tensor own = x;
      return run_held(Input(own, x.where), std::forward<Rest>(rest)...);
    }
  }
  template <class... Args>
    requires(!internal::starts_with_tensor<Args...>)
  decltype(auto) operator()(Args&&... arguments) {
    return run_held(std::forward<Args>(arguments)...);
  }

  BACKTAPE_LAYER_BASE(Layer)

  /// A deep copy.
  Self clone() const { return std::move(static_cast<Self&>(*clone_of(*this))); }

 protected:
  template <class... Args>
    requires(!(std::derived_from<Args, Module> || ...))
  BACKTAPE_OUT_OF_LINE explicit Layer(const Args&... arguments) {
    is_layer_ = true;
    // If the constructor takes one more argument, a copy would get its default.
    if constexpr (std::constructible_from<Self, const Args&...> &&
                  !std::constructible_from<Self, const Args&..., internal::AnyArgument<Module>>) {
      set_rebuild([arguments...] { return std::make_unique<Self>(arguments...); });
    }
  }

 private:
  template <class... Args>
  decltype(auto) run_held(Args&&... arguments) {
    using Places = std::index_sequence_for<Args...>;
    return [&]<std::size_t... kPlace>(std::index_sequence<kPlace...>) -> decltype(auto) {
      return run(internal::held<internal::takes_held<Self, kPlace, Places, Args...>>(std::forward<Args>(arguments))...);
    }(Places());
  }

  template <class... Args>
  decltype(auto) run(Args&&... arguments) {
    if (typeid(*this) != typeid(Self)) refuse_subclass(typeid(Self));
    revision();  // a compiled function depends on the hooks and the successor
    Self& self = static_cast<Self&>(*this);
    // A reference to an argument would not outlast this call.
    using Result = decltype(self.forward(std::forward<Args>(arguments)...));
    using Returned =
        std::conditional_t<std::same_as<Result, const Tensor&> || std::same_as<Result, Indexed>, Tensor, Result>;
    try {
      if (successor_ != nullptr || !forward_hooks_.empty()) [[unlikely]] {
        if constexpr (std::same_as<Returned, Tensor> && internal::starts_with_tensor<Args...>) {
          const Tensor input = std::get<0>(std::tie(arguments...));
          if (successor_ == nullptr) return run_hooks(input, self.forward(std::forward<Args>(arguments)...));
          if (sizeof...(Args) == 1) return call_child(*successor_, input);
        }
        require_plain_call();
      }
      return static_cast<Returned>(self.forward(std::forward<Args>(arguments)...));
    } catch (const Error& error) {
      rethrow_with_path(error);
    }
  }
};

/// A Layer whose errors name the line that called it.
template <class Self>
using BuiltInLayer = Layer<Self, true>;

}  // namespace backtape::nn
