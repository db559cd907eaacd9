#pragma once

#include <backtape/autograd/detail/nested.h>
#include <backtape/autograd/detail/pool.h>
#include <backtape/autograd/transforms/watched.h>

#include <optional>

namespace backtape {
namespace detail {

/// One call of a compiled function, without its types.
struct CompiledCall {
  pool::Vector<int64_t> key;  // what is no tensor
  pool::Vector<Tensor> tensors;
  /// Gives the result's tensors, and leaves the rest of it in `structure`.
  std::function<Tensors(const Tensors& arguments, std::shared_ptr<const void>& structure)> function;
};

struct CompiledResult {
  pool::Vector<Tensor> tensors;
  std::shared_ptr<const void> structure;
};

class ProgramCache;
std::shared_ptr<ProgramCache> make_program_cache(Location where);
/// Nothing if the function itself must be called.
std::optional<CompiledResult> run_compiled(ProgramCache& cache, CompiledCall& call);
std::string describe_compiled(ProgramCache& cache, CompiledCall& call);

template <class T>
void add_argument(CompiledCall& call, const T& argument) {
  if constexpr (TensorArgument<T>) {
    const std::span<const Tensor> tensors = tensors_in(argument);
    call.tensors.insert(call.tensors.end(), tensors.begin(), tensors.end());
    call.key.push_back(std::ssize(tensors));
  } else if constexpr (std::floating_point<T>) {
    call.key.push_back(std::bit_cast<int64_t>(static_cast<double>(argument)));
  } else if constexpr (std::integral<T> || std::is_enum_v<T>) {
    call.key.push_back(static_cast<int64_t>(argument));
  } else {
    static_assert(
        requires { argument.revision(); },
        "an argument of a compiled function is a Tensor, a vector of them, a number or a module");
    call.key.insert(call.key.end(), {reinterpret_cast<std::intptr_t>(&argument), argument.revision()});
  }
}

}  // namespace detail

/// What `compile` gives. Copies share their programs.
template <class F>
class Compiled {
 public:
  Compiled(F function, Location where) : function_(std::move(function)), cache_(detail::make_program_cache(where)) {}

  template <class... Args>
    requires std::invocable<F&, detail::Passed<Args>&...>
  auto operator()(Args&&... arguments) const {
    using Result = detail::ResultOf<F, Args...>;
    return with_call(
        [&](detail::CompiledCall& call) -> Result {
          std::optional<detail::CompiledResult> found = detail::run_compiled(*cache_, call);
          if (!found) return detail::call_with(function_, call.tensors, arguments...);
          Result result = *static_cast<const Result*>(found->structure.get());
          detail::put_tensors(result, found->tensors.data());
          return result;
        },
        arguments...);
  }

  /// The steps that a call with these arguments runs, as text.
  template <class... Args>
  std::string program(Args&&... arguments) const {
    return with_call([&](detail::CompiledCall& call) { return detail::describe_compiled(*cache_, call); },
                     arguments...);
  }

 private:
  template <class... Args>
  auto with_call(const auto& use, Args&... arguments) const {
    const auto on_list = [&](const Tensors& tensors, std::shared_ptr<const void>& structure) {
      auto result = detail::call_with(function_, tensors, arguments...);
      Tensors outputs = detail::take_tensors(result);
      structure = std::make_shared<const decltype(result)>(std::move(result));
      return outputs;
    };
    detail::CompiledCall call{{}, {}, std::cref(on_list)};
    call.key.reserve(32);
    call.key.push_back(
        reinterpret_cast<std::intptr_t>(&typeid(std::tuple<std::remove_cvref_t<detail::Passed<Args>>*...>)));
    (detail::add_argument(call, arguments), ...);
    return use(call);
  }

  mutable F function_;
  std::shared_ptr<detail::ProgramCache> cache_;
};

template <class F>
inline constexpr bool detail::kIsStateless<Compiled<F>> = true;

/// A function that gives the same results and gradients, from a fused program. It is traced once for each choice of
/// shapes, types and numbers. It takes tensors, vectors of them, numbers and modules, and gives what one under `vmap`
/// may.
template <class F>
Compiled<F> compile(F function, Location where = Location::current()) {
  static_assert(detail::kIsStateless<F>,
                "compile takes a function without captures, which could go stale: pass each value as an argument");
  return {std::move(function), where};
}

}  // namespace backtape
