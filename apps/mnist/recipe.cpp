#include "apps/mnist/recipe.h"

#include <backtape/autograd/ops.h>
#include <backtape/nn/names.h>

#include <fmt/ranges.h>

#include "apps/common/arguments.h"

namespace backtape::mnist {
namespace {

/// Calls `visit(flag, member, help, validator)` for each setting that a flag overrides.
void for_each_setting(const auto& visit) {
  using app::above;
  using app::at_least;
  visit("--hidden", &Recipe::hidden, "Widths of the hidden layers, such as 32,16", at_least(1, 1e6));
  visit("--epochs", &Recipe::epochs, "Passes over the training set", at_least(1, 1e9));
  visit("--batch", &Recipe::batch, "Examples in a step", at_least(1));
  visit("--lr", &Recipe::lr, "Learning rate; under a schedule, its peak", above(0));
  visit("--optimizer", &Recipe::optimizer, "sgd, momentum, nesterov, rmsprop, adam or adamw", app::optimizer_name());
  visit("--weight-decay", &Recipe::weight_decay, "Weight decay", at_least(0));
  visit("--schedule", &Recipe::schedule, "constant, cosine or one-cycle",
        CLI::IsMember({"constant", "cosine", "one-cycle"}, CLI::ignore_case).description(""));
  visit("--warmup", &Recipe::warmup, "Share of the steps in which a schedule's rate rises", at_least(0, 1));
  visit("--init-deviation", &Recipe::init_deviation,
        "Draw weights from N(0, X²), with zero biases; 0 initializes as PyTorch does", at_least(0));
  visit("--pixel-scale", &Recipe::pixel_scale, "Multiplies pixels of 0 to 255", above(0));
  visit("--shift", &Recipe::shift, "Move each training picture at random by up to this many pixels", at_least(0, 1e4));
  visit("--label-smoothing", &Recipe::label_smoothing, "Share of each label to spread over all classes",
        at_least(0, 1));
  visit("--clip-norm", &Recipe::clip_norm, "Limit on the gradients' norm; 0 for none", at_least(0));
  visit("--validation", &Recipe::validation, "Share of the training set to hold out, and to report on each epoch",
        at_least(0, 0.9));
  visit("--patience", &Recipe::patience, "Stop after this many epochs without a lower validation loss; 0 never does",
        at_least(0));
  visit("--seed", &Recipe::seed, "Seeds the weights, the order of the batches and the shifts", at_least(0));
}

template <class T>
std::string text_of(const T& value) {
  return fmt::format("{}", value);
}
std::string text_of(const std::vector<int64_t>& list) { return fmt::format("{}", fmt::join(list, ",")); }

template <class T>
void read_into(T& value, const std::string& text) {
  require(CLI::detail::lexical_cast(text, value), "the checkpoint's setting \"{}\" is damaged", text);
}
void read_into(std::vector<int64_t>& list, const std::string& text) {
  list.clear();
  for (const std::string& item : CLI::detail::split(text, ',')) read_into(list.emplace_back(), item);
}

Recipe tuned(Recipe recipe) {
  recipe.optimizer = "adamw";
  recipe.weight_decay = 0.01;
  recipe.schedule = "one-cycle";
  recipe.init_deviation = 0;
  recipe.pixel_scale = 1.0 / 255;
  recipe.shift = 1;
  recipe.label_smoothing = 0.1;
  return recipe;
}

}  // namespace

const Recipe& recipe_named(const std::string& name) {
  static const Recipe kRecipes[] = {
      {},
      tuned({.name = "accurate", .hidden = {512, 256}, .batch = 128, .lr = 4e-3}),
      tuned({.name = "cnn", .architecture = "cnn", .hidden = {128}, .epochs = 5, .batch = 64, .lr = 1e-2}),
      {.name = "table",
       .epochs = 30,
       .batch = 32,
       .optimizer = "adam",
       .schedule = "cosine",
       .init_deviation = 0,
       .pixel_scale = 1.0 / 255}};
  return nn::find_by_name(kRecipes, name, "recipe");
}

Recipe recipe_for(const data::Examples& training, const std::string& name) {
  const bool is_grey = training.inputs.dim() == 3;
  Recipe recipe = recipe_named(!name.empty() ? name : is_grey ? "classic" : "table");
  if (!training.are_pictures()) return recipe;
  // Raw pixels and small weights suit thin strokes on black. Past twice Fashion-MNIST's energy, every unit dies.
  const Tensor sample = training.inputs[Slice(0, None, 1 + training.size() / 200)].to(kFloat32);
  if (!is_grey || sum(sample * sample).item() > 2.5e7 * static_cast<double>(sample.size(0))) {
    recipe.pixel_scale = 1.0 / 255;
    recipe.init_deviation = 0;
  }
  return recipe;
}

RecipeFlags::RecipeFlags(CLI::App& command) : command_(command) {
  command
      .add_option("--recipe", given_.name,
                  "classic: the textbook 784-32-16-10 network (the default for grey pictures)\n"
                  "accurate: a wider one, with AdamW, a schedule and shifts\n"
                  "cnn: two convolutions with batch norm\n"
                  "table: a small one, with Adam (the default for tables and colour pictures)")
      ->check(app::known_name(recipe_named));
  for_each_setting([&](const char* flag, auto member, const char* help, const CLI::Validator& validator) {
    command.add_option(flag, given_.*member, fmt::format("{} (classic: {})", help, text_of(given_.*member)))
        ->transform(validator)
        ->group("Changes to the recipe");
  });
  command.add_flag("--flip", given_.flip, "Mirror half of the training pictures, at random")
      ->group("Changes to the recipe");
  command.get_option("--hidden")->delimiter(',')->type_name("N,N");
}

Recipe RecipeFlags::resolve(const data::Examples& training, const data::Metadata& saved) const {
  const std::string name = saved.contains("--recipe") ? saved.at("--recipe") : "";
  Recipe recipe = recipe_for(training, command_.count("--recipe") > 0 ? given_.name : name);
  for_each_setting([&](const char* flag, auto member, const char* /*help*/, const CLI::Validator& /*validator*/) {
    if (saved.contains(flag)) read_into(recipe.*member, saved.at(flag));
    if (command_.count(flag) > 0) recipe.*member = given_.*member;
  });
  recipe.flip = given_.flip || saved.contains("--flip");
  if (recipe.patience > 0 && recipe.validation == 0)
    throw app::UsageError("--patience needs --validation, such as --validation 0.1");
  return recipe;
}

data::Metadata settings_of(const Recipe& recipe) {
  data::Metadata settings = {{"--recipe", recipe.name}};
  for_each_setting([&](const char* flag, auto member, const char* /*help*/, const CLI::Validator& /*validator*/) {
    settings[flag] = text_of(recipe.*member);
  });
  if (recipe.flip) settings["--flip"] = "yes";
  return settings;
}

}  // namespace backtape::mnist
