#include "apps/mnist/classifier.h"

#include <backtape/backtape.h>
#include <backtape/data/files.h>

#include <nlohmann/json.hpp>

#include "apps/mnist/recipe.h"

namespace backtape::mnist {
namespace {

constexpr const char* kVersionKey = "backtape_model";
constexpr const char* kVersion = "2";

/// Calls `visit(key, value)` for each item of the metadata, whose values are JSON.
void for_each_item(auto& blueprint, const std::string& version, const auto& visit) {
  visit("architecture", blueprint.architecture);
  visit("hidden", blueprint.hidden);
  visit("input_shape", blueprint.schema.shape);
  visit("input_scale", blueprint.input_scale);
  visit("feature_means", blueprint.feature_means);
  visit("feature_deviations", blueprint.feature_deviations);
  visit("feature_names", blueprint.feature_names);
  visit("classes", blueprint.schema.classes);
  visit("character_box", blueprint.character_box);
  visit("held_out_from", blueprint.held_out_from);
  if (version == "1") return;
  visit("exact", blueprint.is_exact);
  visit("white", blueprint.schema.white);
  visit("dim_files", blueprint.schema.has_dim_files);
  visit("label", blueprint.schema.label);
  visit("label_place", blueprint.schema.label_place);
  visit("index", blueprint.schema.has_index);
  visit("width", blueprint.schema.width);
  visit("columns", blueprint.schema.columns);
  visit("left_out", blueprint.schema.left_out);
  visit("categories", blueprint.schema.categories);
}

/// The usual size of a character, or 0 unless the pictures are thin light strokes with a black margin.
int64_t character_box(const Tensor& pictures) {
  const Tensor sample = pictures[Slice(0, None, 1 + pictures.size(0) / 200)];
  const auto extents = [&](int64_t axis) { return sum(any(sample > 32, axis), 1); };
  const auto box = sort(maximum(extents(1), extents(2))).values[sample.size(0) / 2].item<int64_t>();
  const bool is_character =
      sample.size(1) == sample.size(2) && 10 * box <= 9 * sample.size(1) && mean(sample > 127).item() < 0.25;
  return is_character ? box : 0;
}

Blueprint blueprint_for(const Recipe& recipe, const data::Examples& training) {
  Blueprint blueprint{recipe.architecture, recipe.hidden, training.schema, training.inputs.dtype() == kFloat64};
  blueprint.schema.classes = training.labels.classes;
  if (training.are_pictures()) {
    blueprint.input_scale = recipe.pixel_scale;
    blueprint.character_box = training.inputs.dim() == 3 ? character_box(training.inputs) : 0;
    return blueprint;
  }
  Tensor features = training.inputs.to(kFloat64);
  if (!all_finite(features)) {
    const Tensor is_missing = isnan(features);
    features = where(is_missing, sum(where(is_missing, 0, features), 0) / clamp(sum(!is_missing, 0), 1), features);
  }
  const Tensor deviations = backtape::std(features, 0, {.correction = 0});
  blueprint.feature_means = mean(features, 0).to_vector<double>();
  blueprint.feature_deviations = where(amax(features, 0) > amin(features, 0), deviations, 1).to_vector<double>();
  blueprint.feature_names = training.columns;
  return blueprint;
}

bool is_consistent(const data::Schema& schema) {
  const auto is_column = [&](int64_t place) { return place >= 0 && place < schema.width; };
  const size_t rank = schema.shape.size();
  return (rank == 1 || rank == 2 || (rank == 3 && schema.shape[0] == 3)) && schema.white >= 0 &&
         (schema.white > 0 || !schema.has_dim_files) &&
         (schema.columns.empty() || std::ssize(schema.columns) == schema.width) &&
         std::ranges::all_of(schema.left_out, is_column) &&
         std::ranges::all_of(schema.categories, [&](const auto& item) {
           return is_column(item.first) && !schema.left_out.contains(item.first);
         });
}

Blueprint blueprint_in(const data::TensorFile& file) {
  require(file.metadata.contains(kVersionKey),
          "it is not a model that backtape-mnist train wrote: its metadata has no {}", kVersionKey);
  const std::string& version = file.metadata.at(kVersionKey);
  require(version == "1" || version == kVersion, "it is a model of version {}, and this program reads up to version {}",
          version, kVersion);
  Blueprint blueprint;
  for_each_item(blueprint, version, [&](const char* key, auto& value) {
    try {
      nlohmann::json::parse(file.metadata.at(key)).get_to(value);
    } catch (const std::exception&) {
      fail("the item {} of its metadata is missing or damaged", key);
    }
  });
  if (version == "1") {
    blueprint.is_exact = false;
    blueprint.schema.width = Shape(blueprint.schema.shape).numel();
    blueprint.schema.columns = blueprint.feature_names;
  }
  // The network is built before the weights are matched to it, so its size must be plausible first.
  int64_t stored = 0;
  for (const auto& [name, tensor] : file.tensors) stored += tensor.numel();
  const size_t rank = blueprint.schema.shape.size();
  int64_t width = Shape(blueprint.schema.shape).numel();
  const auto features = static_cast<size_t>(rank == 1 ? width : 0);
  bool fits = is_consistent(blueprint.schema) && blueprint.feature_means.size() == features &&
              blueprint.feature_deviations.size() == features && blueprint.hidden.size() <= file.tensors.size();
  std::vector<int64_t> widths = blueprint.hidden;
  widths.push_back(std::ssize(blueprint.schema.classes));
  for (const int64_t next : widths) fits = fits && Shape{std::exchange(width, next), next}.numel() <= 4 * stored;
  require(fits, "its metadata describes another network than its weights");
  return blueprint;
}

/// Returns how many features they give.
int64_t append_convolutions(nn::Sequential& network, Shape picture) {
  const int64_t channels = picture.size() == 3 ? 3 : 1;
  if (channels == 3) picture = picture.without(0);
  require(picture.size() == 2 && std::min(picture[0], picture[1]) >= 16,
          "the cnn recipe takes pictures of at least 16 × 16, not {}", picture);
  for (const int layer : {1, 2}) {
    network.append(fmt::format("conv{}", layer), nn::Conv2d(layer == 1 ? channels : 16, int64_t{16} * layer, 5));
    network.append(fmt::format("conv{}_pool", layer), nn::MaxPool2d(2));
    network.append(fmt::format("conv{}_norm", layer), nn::BatchNorm(int64_t{16} * layer));
    network.append(fmt::format("conv{}_relu", layer), nn::ReLU());
    for (int64_t& side : picture) side = (side - 4) / 2;
  }
  network.append("flatten", nn::Flatten());
  return 32 * picture.numel();
}

nn::Sequential network_for(const Blueprint& blueprint) {
  nn::Sequential network;
  const bool is_cnn = blueprint.architecture == "cnn";
  require(is_cnn || blueprint.architecture == "mlp", "there is no architecture named \"{}\"", blueprint.architecture);
  int64_t width =
      is_cnn ? append_convolutions(network, Shape(blueprint.schema.shape)) : Shape(blueprint.schema.shape).numel();
  int layer = 0;
  for (const int64_t next : blueprint.hidden) {
    network.append(fmt::format("fc{}", ++layer), nn::Linear(std::exchange(width, next), next));
    if (is_cnn) network.append(fmt::format("fc{}_norm", layer), nn::BatchNorm(next));
    network.append(fmt::format("relu{}", layer), nn::ReLU());
  }
  network.append(fmt::format("fc{}", ++layer), nn::Linear(width, std::ssize(blueprint.schema.classes)));
  return network;
}

}  // namespace

Classifier::Classifier(Blueprint plan) : blueprint(std::move(plan)), network(network_for(blueprint)) {}

Classifier::Classifier(const Recipe& recipe, const data::Examples& training)
    : Classifier(blueprint_for(recipe, training)) {
  if (recipe.init_deviation == 0) return;
  for (const auto& [name, parameter] : network.named_parameters()) {
    if (parameter.dim() > 1) nn::init::normal_(parameter, 0, recipe.init_deviation);
    if (name.ends_with(".bias")) nn::init::zeros_(parameter);
  }
}

Classifier Classifier::load(const std::string& path) {
  const data::TensorFile file = data::read_safetensors(path);
  return data::naming(path, [&] {
    Classifier classifier(blueprint_in(file));
    classifier.network.load_state_dict(file.tensors);
    for (const auto& [name, tensor] : file.tensors) require(all_finite(tensor), "{} holds NaN or infinity", name);
    classifier.network.eval();
    return classifier;
  });
}

void Classifier::save(const std::string& path) const {
  data::Metadata metadata = {{kVersionKey, kVersion}, {"format", "pt"}};
  for_each_item(blueprint, kVersion, [&](const char* key, const auto& value) {
    metadata[key] = nlohmann::json(value).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  });
  nn::save(network, path, metadata);
}

Tensor Classifier::prepared(const Tensor& inputs, DType precision) const {
  const Shape shape(blueprint.schema.shape);
  if (blueprint.architecture == "cnn") return inputs.reshape({inputs.size(0), -1, shape[-2], shape[-1]});
  if (takes_pictures()) return inputs.flatten(1);
  const Tensor offsets = inputs - tensor(blueprint.feature_means).to(precision);
  const Tensor standardized = (offsets / tensor(blueprint.feature_deviations).to(precision)).to(kFloat32);
  return where(isnan(standardized), 0, standardized);  // a missing number gets the mean
}

data::Dataset Classifier::dataset(const data::Examples& examples) const {
  const Shape wanted(blueprint.schema.shape);
  require(examples.inputs.shape().without(0) == wanted, "the model takes {} of shape {}, and the data has {} of {}",
          takes_pictures() ? "pictures" : "rows", wanted, examples.are_pictures() ? "pictures" : "rows",
          examples.inputs.shape().without(0));
  const Tensor inputs = prepared(examples.inputs, kFloat64);
  require(takes_pictures() || all_finite(inputs), "the data holds a number far outside the training set's");
  return {
      inputs, data::renumbered(examples.labels, blueprint.schema.classes).indices, {.scale = blueprint.input_scale}};
}

nn::StepFunction Classifier::step_function(double label_smoothing) {
  return [this, label_smoothing](const data::Batch& batch) -> nn::StepResult {
    const Tensor logits = network(batch.x);
    return {nn::cross_entropy(logits, batch.y, {.label_smoothing = label_smoothing}), logits};
  };
}

Tensor Classifier::probabilities(const data::Examples& examples) {
  const nn::EvalGuard evaluating(network);
  data::DataLoader loader(dataset(examples), {.batch = kEvaluationBatch});
  std::vector<Tensor> parts;
  for (const data::Batch& batch : loader) parts.push_back(softmax(network(batch.x), 1));
  return cat(parts);
}

Tensor for_png(const Tensor& picture) { return (picture.dim() == 3 ? picture.permute({1, 2, 0}) : picture).to(kUInt8); }

}  // namespace backtape::mnist
