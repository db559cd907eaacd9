#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape {

/// A function that gives a Tensor, and takes one to four tensors or a `const std::vector<Tensor>&`.
class TensorFunction {
 public:
  template <class F>
    requires(!std::same_as<F, TensorFunction>)
  TensorFunction(F function) {
    using T = const Tensor&;
    if constexpr (std::invocable<F&, T>) {
      spread(std::move(function), std::make_index_sequence<1>());
    } else if constexpr (std::invocable<F&, T, T>) {
      spread(std::move(function), std::make_index_sequence<2>());
    } else if constexpr (std::invocable<F&, T, T, T>) {
      spread(std::move(function), std::make_index_sequence<3>());
    } else if constexpr (std::invocable<F&, T, T, T, T>) {
      spread(std::move(function), std::make_index_sequence<4>());
    } else {
      call_ = std::move(function);
    }
  }

  Tensor operator()(const Tensors& inputs) const { return call_(inputs); }
  Tensor operator()(const std::derived_from<Tensor> auto&... inputs) const { return call_({inputs...}); }

 private:
  template <class F, std::size_t... kIndex>
  void spread(F function, std::index_sequence<kIndex...> /*indices*/) {
    call_ = [function = std::move(function)](const Tensors& inputs) mutable -> Tensor {
      require(inputs.size() == sizeof...(kIndex), "a function of {} tensors was given {}", sizeof...(kIndex),
              inputs.size());
      return function(inputs[kIndex]...);
    };
  }

  std::function<Tensor(const Tensors&)> call_;
};

}  // namespace backtape
