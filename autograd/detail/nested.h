#pragma once

// Reaching the tensors in a transformed function's arguments and result.

#include <backtape/autograd/tensor.h>

#include <tuple>

namespace backtape::detail {

template <class T>
inline constexpr bool kIsVector = false;
template <class T, class Allocator>
inline constexpr bool kIsVector<std::vector<T, Allocator>> = true;

struct AnyMember {
  template <class T>
  operator T() const;
};

/// A struct of so many members, such as ValueAnd or linalg::SVD.
template <class T, class... Each>
concept HasMembers = std::is_aggregate_v<T> && requires { T{Each()...}; } && !requires { T{Each()..., AnyMember()}; };

template <class T>
void for_each_tensor(T& value, const auto& visit) {
  if constexpr (std::same_as<T, Tensor>) {
    visit(value);
  } else if constexpr (std::same_as<T, Indexed>) {
    visit(value = Tensor(value));  // which lets go of what it was taken from
  } else if constexpr (kIsVector<T>) {
    for (auto& item : value) for_each_tensor(item, visit);
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply([&](auto&... item) { (for_each_tensor(item, visit), ...); }, value);
  } else if constexpr (HasMembers<T, AnyMember, AnyMember, AnyMember>) {
    auto& [first, second, third] = value;
    for_each_tensor(first, visit), for_each_tensor(second, visit), for_each_tensor(third, visit);
  } else {
    static_assert(HasMembers<T, AnyMember, AnyMember>,
                  "a transformed function must give a Tensor, or a vector, array, tuple or pair of them");
    auto& [first, second] = value;
    for_each_tensor(first, visit), for_each_tensor(second, visit);
  }
}

/// Moves the tensors out of a value, and leaves its structure.
template <class T>
Tensors take_tensors(T& value) {
  Tensors tensors;
  for_each_tensor(value, [&](Tensor& x) { tensors.push_back(std::move(x)); });
  return tensors;
}

/// Moves as many in again, and returns the first that is left.
template <class T>
Tensor* put_tensors(T& value, Tensor* next) {
  for_each_tensor(value, [&](Tensor& x) { x = std::move(*next++); });
  return next;
}

template <class T>
concept TensorArgument =
    std::derived_from<std::remove_cvref_t<T>, Tensor> || std::same_as<std::remove_cvref_t<T>, Tensors>;

/// What the function is called with: its own handles to tensors, or else the caller's argument.
template <class T>
using Passed = std::conditional_t<std::derived_from<std::remove_cvref_t<T>, Tensor>, Tensor,
                                  std::conditional_t<TensorArgument<T>, Tensors, T&>>;

/// The tensors of one argument.
template <class T>
std::span<const Tensor> tensors_in(const T& argument) {
  if constexpr (std::derived_from<T, Tensor>) return {static_cast<const Tensor*>(&argument), 1};
  if constexpr (std::same_as<T, Tensors>) return argument;
  return {};
}

/// Calls the function with the next of `tensors` in place of each that its arguments hold.
template <class F, class... Args>
auto call_with(F& function, std::span<const Tensor> tensors, Args&... arguments) {
  const Tensor* next = tensors.data();
  const auto passed = [&]<class T>(T& argument) -> Passed<T> {
    const Tensor* const first = std::exchange(next, next + tensors_in(argument).size());
    if constexpr (std::same_as<Passed<T>, Tensor>) {
      return *first;
    } else if constexpr (TensorArgument<T>) {
      return Tensors(first, next);
    } else {
      return argument;  // NOLINT(bugprone-return-const-ref-from-parameter): it outlives the call
    }
  };
  std::tuple<Passed<Args>...> own{passed(arguments)...};
  auto result = std::apply(function, own);
  std::size_t place = 0;
  const auto require_same = [&](std::span<const Tensor> after) {
    for (const Tensor& x : after) {
      const bool is_same = place < tensors.size() && x.defined() == tensors[place].defined() &&
                           (!x.defined() || x.id() == tensors[place].id());
      require(is_same,
              "a transformed function assigned to an argument, which its caller would not see; return the value");
      ++place;
    }
  };
  std::apply([&](const auto&... each) { (require_same(tensors_in(each)), ...); }, own);
  return result;
}

template <class F, class... Args>
using ResultOf = std::remove_cvref_t<std::invoke_result_t<F&, Passed<Args>&...>>;

/// Whether a function holds nothing that could change between calls.
template <class F>
inline constexpr bool kIsStateless = std::is_empty_v<F> || std::is_pointer_v<F>;

}  // namespace backtape::detail
