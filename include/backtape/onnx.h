#pragma once

// Writes a function, such as a model's forward pass, as an ONNX file. Link backtape::onnx.

#include <backtape/autograd/detail/nested.h>
#include <backtape/data/path.h>

#include <map>

namespace backtape::onnx {

struct Options {
  /// By default "input" and "output", or "input0", "input1" and so on if there are several.
  std::vector<std::string> input_names{};
  std::vector<std::string> output_names{};
  /// Further free axes, by input: `{{"tokens", {{1, "length"}}}}`. Axes of one name have one size. An input's first
  /// axis is free already, unless it gets the name "" or another of its axes is named "batch".
  std::map<std::string, std::map<int64_t, std::string>> dynamic_axes{};
  std::map<std::string, std::string> metadata{};
};

namespace internal {

void save(const std::function<Tensors(const Tensors&)>& function, const Tensors& examples, const data::Path& path,
          const Options& options, Location where);

Tensors tensors_of(auto result) { return detail::take_tensors(result); }

}  // namespace internal

/// The function takes the example, and gives a Tensor, or a vector, tuple or struct of them. It is called several
/// times, with other sizes along the free axes. If it cannot be exported, that is an error, and the file stays as it
/// was.
template <class F>
void save(F&& function, const Tensor& example, const data::Path& path, const Options& options = {},
          Location where = Location::current()) {
  internal::save([&](const Tensors& inputs) { return internal::tensors_of(function(inputs[0])); }, {example}, path,
                 options, where);
}

/// The same with an argument for each example in the braces.
template <class F, std::size_t kCount>
  requires(kCount > 1)
void save(F&& function, const Tensor (&examples)[kCount], const data::Path& path, const Options& options = {},
          Location where = Location::current()) {
  const auto spread = [&]<std::size_t... kIndex>(const Tensors& inputs, std::index_sequence<kIndex...>) {
    return internal::tensors_of(function(inputs[kIndex]...));
  };
  internal::save([&](const Tensors& inputs) { return spread(inputs, std::make_index_sequence<kCount>()); },
                 {examples, examples + kCount}, path, options, where);
}

/// The same for a function of a vector.
template <class F, std::same_as<Tensors> Examples>
void save(F&& function, const Examples& examples, const data::Path& path, const Options& options = {},
          Location where = Location::current()) {
  internal::save([&](const Tensors& inputs) { return internal::tensors_of(function(inputs)); }, examples, path, options,
                 where);
}

}  // namespace backtape::onnx
