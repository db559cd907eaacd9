#include <backtape/data/files.h>
#include <backtape/onnx.h>
#include <backtape/onnx/translate.h>

#include <fmt/ranges.h>

namespace backtape::onnx {
namespace {

using Names = std::vector<std::string>;

Names names_for(const Names& given, const char* stem, size_t count) {
  require(given.empty() || given.size() == count, "there are {} names for {} {}s", given.size(), count, stem);
  Names names = given;
  while (names.size() < count) names.push_back(count == 1 ? stem : fmt::format("{}{}", stem, names.size()));
  return names;
}

/// The name of each axis of each example, which is empty if its size is fixed.
std::vector<Names> axis_names(const Tensors& examples, const Names& inputs, const Options& options) {
  for (const auto& [input, axes] : options.dynamic_axes)
    require(std::ranges::count(inputs, input) > 0, "dynamic_axes names \"{}\", but the inputs are {}", input, inputs);
  std::vector<Names> all;
  std::optional<int64_t> batch;
  for (size_t i = 0; i < examples.size(); ++i) {
    Names& names = all.emplace_back(examples[i].dim());
    bool is_first_named = names.empty();
    const auto asked = options.dynamic_axes.find(inputs[i]);
    for (const auto& [given, name] :
         asked == options.dynamic_axes.end() ? std::map<int64_t, std::string>() : asked->second) {
      const int64_t axis = detail::wrap_axis(given, examples[i].shape());
      names[axis] = name;
      is_first_named |= axis == 0 || name == "batch";
      if (name == "batch" && !batch) batch = examples[i].size(axis);
    }
    if (is_first_named) continue;
    if (!batch) batch = examples[i].size(0);
    names[0] = batch == examples[i].size(0) ? "batch" : inputs[i] + "_rows";
  }
  return all;
}

std::vector<FreeAxis> free_axes(const Tensors& examples, const std::vector<Names>& names) {
  std::vector<FreeAxis> axes;
  for (size_t input = 0; input < examples.size(); ++input) {
    for (int64_t axis = 0; axis < examples[input].dim(); ++axis) {
      const std::string& name = names[input][axis];
      const int64_t size = examples[input].size(axis);
      if (name.empty()) continue;
      auto known = std::ranges::find(axes, name, &FreeAxis::name);
      if (known == axes.end()) known = axes.insert(known, {name, size});
      require(size > 0, "the example of shape {} is empty along the free axis \"{}\"", examples[input].shape(), name);
      require(size == known->size, "the examples have the sizes {} and {} for the axis \"{}\"", known->size, size,
              name);
      known->places.emplace(input, axis);
    }
  }
  return axes;
}

std::vector<Dimension> declared(const SampledShape& shape, const std::vector<Probe>& probes,
                                const std::vector<FreeAxis>& axes) {
  std::vector<Dimension> dimensions;
  for (const Samples& size : shape) {
    Dimension& dimension = dimensions.emplace_back("");
    if (is_fixed(size)) dimension = static_cast<int64_t>(size[0]);
    for (size_t i = 0; i < axes.size(); ++i) {
      const auto size_in = [i](const Probe& probe) { return static_cast<double>(probe.sizes[i]); };
      if (std::ranges::equal(size, probes, {}, {}, size_in)) dimension = axes[i].name;
    }
  }
  return dimensions;
}

}  // namespace

void internal::save(const std::function<Tensors(const Tensors&)>& function, const Tensors& examples,
                    const data::Path& path, const Options& options, Location where) {
  const auto blamed = [&](const auto& work) { detail::with_caller("export", where, work); };
  Names names;
  std::vector<Names> axes_of_inputs;
  std::vector<FreeAxis> axes;
  blamed([&] {
    require(!is_transforming(), "it cannot be used inside a transform");
    require(!examples.empty() && std::ranges::all_of(examples, &Tensor::defined), "each input needs an example");
    names = names_for(options.input_names, "input", examples.size());
    axes_of_inputs = axis_names(examples, names, options);
    axes = free_axes(examples, axes_of_inputs);
  });

  std::optional<size_t> count;
  const auto defined_results = [&](const Tensors& inputs) {
    Tensors results = function(inputs);
    std::erase_if(results, [](const Tensor& x) { return !x.defined(); });
    require(results.size() == count.value_or(results.size()), "it gives another number of tensors");
    count = results.size();
    return results;
  };
  const std::vector<Probe> probes = probes_of(defined_results, examples, axes, where);
  const size_t output_count = count.value_or(0);

  std::unique_ptr<Graph> graph;
  blamed([&] {
    require(output_count > 0, "the function gives no tensor");
    std::ranges::copy(names_for(options.output_names, "output", output_count), std::back_inserter(names));
    graph = std::make_unique<Graph>(names);
  });
  Values inputs;
  for (size_t i = 0; i < examples.size(); ++i) {
    std::vector<Dimension> shape;
    for (const std::string& name : axes_of_inputs[i])
      shape.push_back(name.empty() ? Dimension(examples[i].size(std::ssize(shape))) : Dimension(name));
    inputs.push_back(graph->input(names[i], examples[i].dtype(), shape));
  }
  blamed([&] {
    for (size_t i = inputs.size(); const Operand& output : translate(probes, *graph, inputs, output_count))
      graph->output(names[i++], output, declared(output.shape, probes, axes));
    data::write_file(path, {graph->finish(options.metadata)});
  });
}

}  // namespace backtape::onnx
