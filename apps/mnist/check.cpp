#include <nlohmann/json.hpp>

#include "apps/mnist/commands.h"
#include "apps/mnist/gradient_check.h"
#include "apps/mnist/recipe.h"

namespace backtape::mnist {
namespace {

constexpr int64_t kTrainingSteps = 200;

class Verdict {
 public:
  explicit Verdict(app::Console& console) : console_(console) {}

  void add(const std::string& stage, const std::vector<Comparison>& comparisons) {
    console_.say("\n{:<24}{:>10}{:>10}{:>13}", stage, "float64", "float32", "differences");
    for (const Comparison& row : comparisons) {
      console_.say("  {:<22}{:>10}{:>10}{:>13}  {}", row.gradient, error_text(row.float64), error_text(row.float32),
                   error_text(row.differences), row.passes() ? "ok" : "MISMATCH");
      passed_ &= row.passes();
      app::Json item = {{"stage", stage}, {"gradient", row.gradient}, {"passed", row.passes()}};
      for (const auto& [name, error] :
           {std::pair("float64", row.float64), {"float32", row.float32}, {"differences", row.differences}}) {
        if (!error) continue;
        item[name] = *error;
        worst_ = std::max(worst_, *error);
      }
      rows_.push_back(item);
    }
  }

  int conclude() {
    console_.say("{:<24}{:>10.0e}{:>10.0e}{:>13.0e}\n", "Limits", kFloat64Limit, kFloat32Limit, kDifferencesLimit);
    if (std::isinf(worst_))
      console_.say("inf marks a reference that is all zero or not finite, and so proves nothing.");
    console_.say("The gradient check {}: the largest relative error is {:.1e}.", passed_ ? "passed" : "FAILED", worst_);
    console_.print_result({{"passed", passed_}, {"max_relative_error", worst_}, {"rows", rows_}});
    return passed_ ? 0 : 1;
  }

 private:
  app::Console& console_;
  bool passed_ = true;
  double worst_ = 0;
  app::Json rows_ = app::Json::array();
};

}  // namespace

int check(const Arguments& arguments, app::Console& console) {
  std::optional<Classifier> saved;
  if (!arguments.model.empty()) saved.emplace(Classifier::load(arguments.model));
  const data::Splits splits =
      load(arguments.source, saved ? saved->read_options() : data::ReadOptions{.exact = true}, console);
  const data::Examples& examples = splits.train.size() > 0 ? splits.train : splits.test;
  if (!saved) require_classes(examples.labels);
  Recipe recipe = recipe_for(examples);
  if (!arguments.hidden.empty()) recipe.hidden = arguments.hidden;
  manual_seed(0);
  Classifier classifier = saved ? std::move(*saved) : Classifier(recipe, examples);
  data::DataLoader loader(classifier.dataset(examples),
                          {.batch = recipe.batch, .shuffle = true, .drop_last = examples.size() >= recipe.batch});

  Verdict verdict(console);
  console.say("Each figure is ‖tape − reference‖ / ‖reference‖. The first two columns' reference is analytic.");
  verdict.add(arguments.model.empty() ? "At the start" : "The saved model", check_gradients(classifier, loader.next()));
  if (arguments.model.empty()) {
    // A small set is soon learned so well that no gradient is left to check.
    const int64_t steps = std::min(kTrainingSteps, 2 * loader.size());
    nn::Optimizer optimizer = nn::make_optimizer(recipe.optimizer, classifier.network.parameters(), {.lr = recipe.lr});
    nn::train(classifier.network, optimizer, loader, classifier.step_function(),
              {.on_step = [&](const nn::Progress& progress) { return progress.step < steps; }});
    verdict.add(fmt::format("After {} steps", steps), check_gradients(classifier, loader.next()));
  }
  return verdict.conclude();
}

}  // namespace backtape::mnist
