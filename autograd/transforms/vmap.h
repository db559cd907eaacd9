#pragma once

#include <backtape/autograd/detail/nested.h>

#include <optional>

namespace backtape {

/// One axis for all, or one for each: `1`, or `{1, None}`. None is for a tensor that all examples share.
class MappedAxes {
 public:
  MappedAxes(std::integral auto axis) : axes_{Axis(axis)} {}
  MappedAxes(std::initializer_list<std::optional<Axis>> axes) : axes_(axes), is_for_all_(false) {}

  /// Whether it serves this many.
  bool fits(std::size_t count) const { return is_for_all_ || axes_.size() == count; }
  std::optional<Axis> operator[](std::size_t index) const { return axes_[is_for_all_ ? 0 : index]; }

 private:
  std::vector<std::optional<Axis>> axes_;
  bool is_for_all_ = true;
};

/// Where `vmap` finds the examples, and where it puts them.
struct VmapOptions {
  MappedAxes in_dims = 0;   ///< For each argument. One that holds no tensor is passed as it is.
  MappedAxes out_dims = 0;  ///< For each tensor of the result.
  int64_t chunk_size = 0;   ///< If set, the function runs on so many examples at a time, which bounds its memory.
};

namespace detail {
/// `arguments` holds the tensors of each.
Tensors map_examples(const std::function<Tensors(const Tensors&)>& function,
                     std::span<const std::span<const Tensor>> arguments, const VmapOptions& options, Location where);
}  // namespace detail

/// What `vmap` gives.
template <class F>
class Vmapped {
 public:
  Vmapped(F function, VmapOptions options, Location where)
      : function_(std::move(function)), options_(std::move(options)), where_(where) {}

  template <class... Args>
    requires std::invocable<F&, detail::Passed<Args>&...>
  auto operator()(Args&&... arguments) const {
    detail::ResultOf<F, Args...> result{};
    const auto on_list = [&](const Tensors& tensors) {
      result = detail::call_with(function_, tensors, arguments...);
      return detail::take_tensors(result);
    };
    const std::array<std::span<const Tensor>, sizeof...(Args)> lists = {detail::tensors_in(arguments)...};
    Tensors outputs = detail::map_examples(std::cref(on_list), lists, options_, where_);
    detail::put_tensors(result, outputs.data());
    return result;
  }

 private:
  mutable F function_;
  VmapOptions options_;
  Location where_;
};

template <class F>
inline constexpr bool detail::kIsStateless<Vmapped<F>> = detail::kIsStateless<F>;

/// Turns a function of one example into one of a batch. It gives what a loop and `stack` would, from one call. The
/// function takes tensors, vectors of them and anything else, and gives a Tensor, or a vector, tuple or pair of them.
template <class F>
Vmapped<F> vmap(F function, VmapOptions options = {}, Location where = Location::current()) {
  return {std::move(function), std::move(options), where};
}

}  // namespace backtape
