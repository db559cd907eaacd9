#pragma once

// Everything that decides what a training run learns.

#include <backtape/data/formats/examples.h>
#include <backtape/data/safetensors.h>

#include <CLI/App.hpp>

namespace backtape::mnist {

/// The defaults are the textbook's.
struct Recipe {
  std::string name = "classic";
  std::string architecture = "mlp";
  std::vector<int64_t> hidden = {32, 16};
  int64_t epochs = 10;
  int64_t batch = 100;
  double lr = 0.01;
  std::string optimizer = "sgd";
  double weight_decay = 0;
  std::string schedule = "constant";
  double warmup = 0.15;
  double init_deviation = 0.01;  // 0 for PyTorch's initialization
  double pixel_scale = 1;
  int64_t shift = 0;
  bool flip = false;
  double label_smoothing = 0;
  double clip_norm = 0;
  double validation = 0;
  int64_t patience = 0;
  int64_t seed = 0;
};

/// The flags of a recipe. Those that the user gives override the recipe's own values.
class RecipeFlags {
 public:
  explicit RecipeFlags(CLI::App& command);

  /// `saved` holds the settings of a run to resume, or nothing.
  Recipe resolve(const data::Examples& training, const data::Metadata& saved) const;

 private:
  CLI::App& command_;
  Recipe given_;
};

const Recipe& recipe_named(const std::string& name);

/// The named recipe, or the default one, suited to these examples.
Recipe recipe_for(const data::Examples& training, const std::string& name = "");

/// Each setting under its flag's name.
data::Metadata settings_of(const Recipe& recipe);

}  // namespace backtape::mnist
