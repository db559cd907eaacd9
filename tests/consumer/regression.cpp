// Trains, saves and loads a model with backtape::nn alone.

#include <backtape/nn.h>

namespace bt = backtape;

int main() {
  const bt::Tensor x = bt::randn({64, 2});
  bt::data::DataLoader loader(bt::data::Dataset(x, bt::sum(x, 1, true)), {.batch = 8, .shuffle = true});
  bt::nn::Linear model(2, 1);
  bt::nn::SGD optimizer(model.parameters(), {.lr = 0.1});
  bt::nn::train(model, optimizer, loader, [&](const auto& batch) { return bt::nn::mse_loss(model(batch.x), batch.y); },
                {.checkpoint = "regression.checkpoint"});
  bt::nn::save(model, "regression.safetensors");
  bt::nn::Linear loaded(2, 1);
  bt::nn::load(loaded, "regression.safetensors");
  return bt::allclose(loaded.weight, bt::ones({1, 2}), 1e-3) ? 0 : 1;
}
