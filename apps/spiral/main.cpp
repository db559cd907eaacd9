// Trains a small network on interleaved spirals, and draws what it learned.

#include <backtape/backtape.h>

#include <nlohmann/json.hpp>

#include "apps/common/arguments.h"

namespace bt = backtape;

namespace {

struct Settings {
  bt::data::SpiralOptions spiral{.classes = 0};
  std::vector<int64_t> hidden = {24, 24};
  std::string activation = "relu";
  bt::nn::NetworkOptions network{.initializer = "kaiming"};
  bt::nn::FitOptions fit{.lr = 0.01, .epochs = 1000};
  int64_t seed = 0;
  int64_t log_every = 100;
  std::string out = "spiral.png";
};

/// Each class's region in a pale hue, under its points in a strong one.
bt::Tensor draw(bt::nn::Network& network, const bt::data::Batch& points, int64_t classes) {
  constexpr int64_t kSide = 640;
  constexpr double kReach = 1.1;
  const bt::Tensor across = bt::linspace(-kReach, kReach, kSide).expand({kSide, kSide});
  std::vector<bt::Tensor> regions;
  for (const bt::Tensor& band : bt::split(bt::stack({across, -across.mT()}, 2).flatten(0, 1), 4096))
    regions.push_back(network.predict(band));
  const bt::Tensor hues = bt::arange(classes).unsqueeze(1) / classes + bt::arange(3) / 3;
  const bt::Tensor colours = 115 + 105 * bt::cos(2 * M_PI * hues);
  const bt::Tensor picture = (175 + 0.33 * colours)[bt::cat(regions)].reshape({kSide, kSide, 3});

  const bt::Tensor offsets = bt::arange(-4, 5);
  const bt::Tensor dot =
      bt::clamp(3.6 - bt::sqrt(bt::square(offsets) + bt::square(offsets.unsqueeze(1))), 0, 1).unsqueeze(2);
  const bt::Tensor places = (points.x * bt::tensor({1.0, -1.0}) / kReach + 1) * (kSide - 1) / 2 + 0.5;
  for (int64_t i = 0; i < places.size(0); ++i) {
    const std::vector<int64_t> at = places[i].to_vector<int64_t>();
    bt::Tensor patch = picture[{bt::Slice(at[1] - 4, at[1] + 5), bt::Slice(at[0] - 4, at[0] + 5)}];
    patch += dot * (0.8 * colours[points.y[i]] - patch);
  }
  return picture.to(bt::kUInt8);
}

int train(Settings settings, bt::app::Console& console) {
  auto& [arms, classes, per_arm] = settings.spiral;
  if (classes == 0) classes = arms;
  if (classes > arms) throw bt::app::UsageError("there cannot be more classes than arms");
  bt::manual_seed(settings.seed);
  const bt::data::Batch points = bt::data::spiral(settings.spiral);

  bt::nn::Network network(2, settings.network);
  for (const int64_t width : settings.hidden) network.add(width, settings.activation);
  network.add(classes).finish("softmax_cross_entropy");
  settings.fit.on_epoch = [&](const bt::nn::History& history) {
    if (std::ssize(history.epochs) % settings.log_every == 0) console.show_epoch(history, settings.fit.epochs, "");
    return true;
  };
  const bt::app::Stopwatch stopwatch;
  network.fit(points.x, points.y, settings.fit);
  const double seconds = stopwatch.seconds();

  const bt::nn::Metrics metrics = network.evaluate(points.x, points.y);
  console.say("Accuracy {:.2f}% on {} points of {} arms in {} classes, after {:.3f} s of training",
              100 * metrics.accuracy, points.y.numel(), arms, classes, seconds);
  bt::data::write_png(settings.out, draw(network, points, classes));
  console.say("Drew {}", settings.out);
  console.print_result(
      {{"accuracy", metrics.accuracy}, {"loss", metrics.loss}, {"train_seconds", seconds}, {"picture", settings.out}});
  return 0;
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): app::run catches what users can cause
  using bt::app::at_least;
  CLI::App program("Trains a small network on interleaved spirals, and draws its decision regions.", "backtape-spiral");
  Settings settings;
  bt::app::Console console;
  program.add_option("--classes", settings.spiral.classes, "Arm i is of class i mod this (default: one for each arm)")
      ->transform(at_least(2, 1000));
  program.option_defaults()->always_capture_default();
  program.add_option("--arms", settings.spiral.arms, "Arms, of 120 points each")->transform(at_least(2, 1000));
  program.add_option("--seed", settings.seed, "Seeds the points and the weights")->transform(at_least(0));
  program.add_option("--out", settings.out, "The PNG file to draw")
      ->type_name("PICTURE")
      ->check(bt::app::known_name([](const std::string& name) {
        bt::require(CLI::detail::to_lower(name).ends_with(".png"),
                    "the picture is a PNG, so its name must end in .png");
      }));
  bt::app::add_hidden_flag(program, settings.hidden);
  program.add_option("--activation", settings.activation, "relu, tanh, sigmoid, elu, softplus or identity")
      ->check(bt::app::known_name([](const std::string& name) { bt::nn::Network().add(1, name); }));
  program.add_option("--init,--initializer", settings.network.initializer, "kaiming, xavier, normal or default")
      ->check(bt::app::known_name([](const std::string& name) { const bt::nn::Network network(0, {name}); }));
  program.add_option("--epochs", settings.fit.epochs, "Passes over the points")->transform(at_least(1));
  program.add_option("--batch", settings.fit.batch, "Points in a step; 0 for all")->transform(at_least(0));
  program.add_option("--lr", settings.fit.lr, "Learning rate")->check(bt::app::above(0));
  program.add_option("--optimizer", settings.fit.optimizer, "sgd, momentum, nesterov, rmsprop, adam or adamw")
      ->check(bt::app::optimizer_name());
  program.add_option("--log-every", settings.log_every, "Print the loss every N epochs")->transform(at_least(1));
  program.option_defaults()->always_capture_default(false);
  bt::app::add_common_flags(program, console);
  return bt::app::run(program, console, argc, argv, [&] { return train(settings, console); });
}
