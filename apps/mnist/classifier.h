#pragma once

// A network together with all that it needs to read raw examples, and its file.

#include <backtape/data/formats/dataset_files.h>
#include <backtape/nn/modules/containers.h>
#include <backtape/nn/train.h>

namespace backtape::mnist {

struct Recipe;

/// What a model file's metadata holds.
struct Blueprint {
  std::string architecture;
  std::vector<int64_t> hidden;
  data::Schema schema;
  bool is_exact = true;  // version 1 rounded features to float32 before it standardized them
  double input_scale = 1;
  std::vector<double> feature_means{};  // these three are empty for pictures
  std::vector<double> feature_deviations{};
  std::vector<std::string> feature_names{};
  int64_t character_box = 0;    // if the pictures are centred characters, light on black: their usual size
  std::string held_out_from{};  // the fingerprint of the one set that was split for training, if one was
};

class Classifier {
 public:
  /// A new network for these examples, initialized from the thread's generator.
  Classifier(const Recipe& recipe, const data::Examples& training);
  static Classifier load(const std::string& path);
  void save(const std::string& path) const;

  /// Raw examples in the network's shape. Features are standardized, at the given precision; pixels are not yet scaled.
  Tensor prepared(const Tensor& inputs, DType precision) const;
  /// The examples as the network takes them, labelled by its own classes. Throws if they do not fit.
  data::Dataset dataset(const data::Examples& examples) const;
  /// The mean cross-entropy and the logits of a batch.
  nn::StepFunction step_function(double label_smoothing = 0);
  /// [examples, classes].
  Tensor probabilities(const data::Examples& examples);

  data::ReadOptions read_options() const { return {.exact = blueprint.is_exact, .schema = blueprint.schema}; }
  bool takes_pictures() const { return blueprint.schema.shape.size() > 1; }

  Blueprint blueprint;
  nn::Sequential network;

 private:
  explicit Classifier(Blueprint plan);
};

/// One picture of `Examples::inputs`, as `write_png` takes it.
Tensor for_png(const Tensor& picture);

/// The batch size for evaluation, which does not change its results.
inline constexpr int64_t kEvaluationBatch = 200;

}  // namespace backtape::mnist
