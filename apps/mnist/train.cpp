#include <backtape/backtape.h>

#include <nlohmann/json.hpp>

#include <csignal>

#include "apps/mnist/commands.h"
#include "apps/mnist/ranks.h"
#include "apps/mnist/recipe.h"
#include "apps/mnist/report.h"
#include "apps/mnist/run_folder.h"

namespace backtape::mnist {
namespace {

// Among a checkpoint's settings.
constexpr const char* kDataKey = "the data";
constexpr const char* kModelKey = "the model's version";

std::atomic<bool> interrupted = false;

/// The first Ctrl-C ends the run after its step, with a checkpoint; a second ends it at once.
void stop_on_signals() {
  for (const int number : {SIGINT, SIGTERM}) {
    std::signal(number, [](int received) {
      interrupted = true;
      std::signal(received, SIG_DFL);
    });
  }
}

std::optional<nn::Schedule> schedule_for(const Recipe& recipe, nn::Optimizer& optimizer, int64_t steps) {
  if (recipe.schedule == "one-cycle") return nn::OneCycleLR(optimizer, steps, {.pct_start = recipe.warmup});
  if (recipe.schedule != "cosine") return std::nullopt;
  return nn::CosineAnnealingLR(optimizer, steps,
                               {.warmup_steps = std::llround(recipe.warmup * static_cast<double>(steps))});
}

std::string watched_name(const Recipe& recipe) { return recipe.validation > 0 ? "validation" : "test"; }

data::Augmentation augmentation_for(const Recipe& recipe, const Classifier& classifier) {
  if (recipe.shift == 0 && !recipe.flip) return nullptr;
  require(classifier.takes_pictures(), "only pictures can be shifted or flipped; add --shift 0, and no --flip");
  const Shape picture(classifier.blueprint.schema.shape);
  const data::Augmentation flip = [picture](const Tensor& x, Generator& generator) {
    return data::random_flip()(x.reshape(picture.inserted(0, -1)), generator).reshape(x.shape());
  };
  const data::Augmentation shift = data::random_shift(recipe.shift, picture);
  return recipe.flip ? data::compose({shift, flip}) : shift;
}

nn::History fit(Classifier& classifier, const Recipe& recipe, const data::Metadata& settings,
                const data::Splits& splits, const RunFolder& folder, const Ranks& ranks, int64_t log_every,
                app::Console& console) {
  data::Dataset training = classifier.dataset(splits.train);
  data::Dataset watched = classifier.dataset(splits.test);
  if (recipe.validation > 0) {
    const data::HoldOut rows(training.size(), recipe.validation, recipe.seed);
    watched = training.subset(rows.held_out);
    training = training.subset(rows.kept);
  }
  // Batch norm cannot learn from a last batch of one.
  const bool drops_last = recipe.architecture == "cnn" && training.size() % recipe.batch == 1;
  data::DataLoader loader(training, {.batch = recipe.batch,
                                     .shuffle = true,
                                     .drop_last = drops_last,
                                     .seed = recipe.seed,
                                     .augment = augmentation_for(recipe, classifier)});
  data::DataLoader validation(watched, {.batch = kEvaluationBatch});
  nn::Optimizer optimizer = nn::make_optimizer(recipe.optimizer, classifier.network.parameters(),
                                               {.lr = recipe.lr, .weight_decay = recipe.weight_decay});
  std::optional<nn::Schedule> schedule = schedule_for(recipe, optimizer, recipe.epochs * loader.size());

  nn::TrainOptions options{.epochs = recipe.epochs,
                           .schedule = schedule ? &*schedule : nullptr,
                           .clip_norm = recipe.clip_norm,
                           .validation = &validation,
                           .patience = recipe.patience,
                           .checkpoint = folder.checkpoint(),
                           .resume = folder.resumes(),
                           .settings = settings};
  options.on_step = [&](const nn::Progress& progress) {
    if (log_every > 0 && progress.step % log_every == 0)
      console.say("step {}  loss {:.4f}", progress.step, progress.loss);
    console.show_progress(progress, loader.size(), recipe.epochs);
    return !interrupted;
  };
  options.on_epoch = [&](const nn::History& history) {
    console.show_epoch(history, recipe.epochs, watched_name(recipe));
    return true;
  };
  const auto together = ranks.share_out(classifier.network, loader);
  stop_on_signals();
  return nn::train(classifier.network, optimizer, loader, classifier.step_function(recipe.label_smoothing), options);
}

}  // namespace

int train(const Arguments& arguments, const RecipeFlags& flags, app::Console& console) {
  const Ranks ranks;
  console.silent = ranks.rank() != 0;
  RunFolder folder(arguments);
  const data::Metadata& saved = folder.saved_settings();
  const bool is_version_1 = saved.contains(kDataKey) && !saved.contains(kModelKey);
  data::Splits splits = is_version_1 ? load_as_in_version_1(arguments.source, saved.at(kDataKey), console)
                                     : load(arguments.source, {.exact = true}, console);
  require(splits.train.size() > 0, "the data holds a test set, but no training set");
  if (!is_version_1) require_classes(splits.train.labels);
  const std::string held_out_from = splits.test.size() == 0 ? fingerprint(splits.train) : "";
  if (!held_out_from.empty()) splits = hold_out_test_set(splits.train, console);
  const Recipe recipe = flags.resolve(splits.train, saved);
  data::Metadata run_settings = settings_of(recipe);
  run_settings[kDataKey] = fingerprint(splits.train);
  if (!is_version_1) run_settings[kModelKey] = "2";
  manual_seed(recipe.seed);
  Classifier classifier(recipe, splits.train);
  classifier.blueprint.held_out_from = held_out_from;
  ranks.meet();
  if (ranks.rank() == 0) folder.create(run_settings);
  console.say("{} the {} recipe on {} examples of shape {} in {} classes, with {} thread{}{}",
              folder.resumes() ? "Resuming" : "Training", recipe.name, splits.train.size(),
              splits.train.inputs.shape().without(0), classifier.blueprint.schema.classes.size(), get_num_threads(),
              get_num_threads() == 1 ? "" : "s",
              ranks.size() == 1 ? "" : fmt::format(" on each of {} ranks", ranks.size()));
  if (ranks.idle_cores() > 0) {
    console.say("The ranks are bound so that {} of this machine's cores stay idle; --bind-to none uses them",
                ranks.idle_cores());
  }

  const nn::History history =
      fit(classifier, recipe, run_settings, splits, folder, ranks, arguments.log_every, console);
  if (ranks.rank() != 0) return 0;
  require(!history.interrupted, "interrupted; to go on, run the same command with --resume --out {}",
          folder.path().string());
  classifier.save(folder.model());

  const Tensor probabilities = classifier.probabilities(splits.test);
  const double accuracy =
      sum(argmax(probabilities, 1) == splits.test.labels.indices).item() / static_cast<double>(splits.test.size());
  double seconds = 0;
  for (const nn::Epoch& epoch : history.epochs) seconds += epoch.seconds;
  console.say("Test accuracy {:.2f}% on {} examples, after {:.2f} s of training", 100 * accuracy, splits.test.size(),
              seconds);
  console.say("Saved {}", folder.model().string());
  data::Metadata settings = settings_of(recipe);
  settings["training examples"] = std::to_string(splits.train.size());
  settings["test set"] = held_out_from.empty() ? "the data's own" : "held out at random";
  write_report({classifier, history, watched_name(recipe), settings, splits.test, probabilities}, folder.path());
  console.say("Report: {}", (folder.path() / "report.html").string());
  console.print_result({{"test_accuracy", accuracy},
                        {"test_count", splits.test.size()},
                        {"train_seconds", seconds},
                        {"epochs", history.epochs.size()},
                        {"held_out", !held_out_from.empty()},
                        {"model", folder.model().string()}});
  return 0;
}

}  // namespace backtape::mnist
