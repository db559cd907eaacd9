#include <backtape/autograd.h>

#include <nlohmann/json.hpp>

#include "apps/mnist/commands.h"

namespace backtape::mnist {

int eval(const Arguments& arguments, app::Console& console) {
  Classifier classifier = Classifier::load(arguments.model);
  data::ReadOptions options = classifier.read_options();
  options.test_only = true;
  const data::Splits splits = load(arguments.source, options, console);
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
