#include <backtape/autograd.h>
#include <backtape/data/files.h>

#include <nlohmann/json.hpp>

#include "apps/mnist/commands.h"
#include "apps/mnist/download.h"

namespace backtape::mnist {

std::string fingerprint(const data::Examples& examples) {
  // A thousand examples from all over the set tell sets apart, and cost nothing to hash.
  const Tensor sample = examples.inputs[Slice(0, None, 1 + examples.size() / 1000)].contiguous();
  const std::string sums = sha256(data::bytes_of(sample)) + sha256(data::bytes_of(examples.labels.indices));
  return fmt::format("{} examples, {}", examples.size(), sha256(sums).substr(0, 16));
}

data::Splits hold_out_test_set(const data::Examples& all, app::Console& console) {
  const data::HoldOut rows(all.size(), 0.2, 0);
  console.say("There is no labelled test set, so a seeded random {} of the {} examples are held out as one.",
              rows.held_out.numel(), all.size());
  return {all.select(rows.kept), all.select(rows.held_out)};
}

int eval(const Arguments& arguments, app::Console& console) {
  Classifier classifier = Classifier::load(arguments.model);
  const data::Splits splits = load(arguments.source, classifier.read_options(true), console);
  data::Examples test = splits.test.size() > 0 ? splits.test : splits.train;
  const bool held_out = splits.test.size() == 0 && fingerprint(test) == classifier.blueprint.held_out_from;
  if (held_out) test = hold_out_test_set(test, console).test;

  data::DataLoader loader(classifier.dataset(test), {.batch = kEvaluationBatch});
  const app::Stopwatch stopwatch;
  const nn::Metrics metrics = nn::evaluate(classifier.network, loader, classifier.step_function());
  const double batch_seconds = stopwatch.seconds() / static_cast<double>(loader.size());
  const int64_t batch = std::min(kEvaluationBatch, test.size());
  console.say("Test accuracy {:.2f}% on {} examples, loss {:.4f}; {:.0f} µs for a batch of {}", 100 * metrics.accuracy,
              test.size(), metrics.loss, 1e6 * batch_seconds, batch);
  console.print_result({{"test_accuracy", metrics.accuracy},
                        {"test_count", test.size()},
                        {"test_loss", metrics.loss},
                        {"held_out", held_out},
                        {"batch", batch},
                        {"batch_seconds", batch_seconds}});
  return 0;
}

}  // namespace backtape::mnist
