// A one-file trainer: trainer DATA

#include <backtape/backtape.h>

namespace bt = backtape;

int main(int /*argc*/, char** argv) {
  const auto [train, test] = bt::data::read_dataset(argv[1]);
  bt::nn::Sequential model{bt::nn::Flatten(), bt::nn::Linear(784, 64), bt::nn::ReLU(), bt::nn::Linear(64, 10)};
  bt::nn::Adam optimizer(model.parameters());
  bt::data::DataLoader loader({train.inputs, train.labels.indices, {.scale = 1.0 / 255}},
                              {.batch = 100, .shuffle = true});
  for (const auto& [x, y] : loader) {
    optimizer.zero_grad();
    bt::nn::cross_entropy(model(x), y).backward();
    optimizer.step();
  }
  const double accuracy = bt::mean(bt::argmax(model(test.inputs / 255), 1) == test.labels.indices).item();
  fmt::print("accuracy {}\n", accuracy);
  return accuracy > 0.75 ? 0 : 1;
}
