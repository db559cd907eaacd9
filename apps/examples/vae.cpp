// A variational autoencoder that learns a set of pictures and draws new ones: example-vae DATA OUT.png
// [EPOCHS]

#include <backtape/backtape.h>

namespace bt = backtape;

constexpr int64_t kLatent = 8;

struct Vae : bt::nn::Module {
  explicit Vae(int64_t pixels)
      : encoder(add("encoder",
                    bt::nn::Sequential{bt::nn::Linear(pixels, 256), bt::nn::ReLU(), bt::nn::Linear(256, 2 * kLatent)})),
        decoder(add("decoder",
                    bt::nn::Sequential{bt::nn::Linear(kLatent, 256), bt::nn::ReLU(), bt::nn::Linear(256, pixels)})) {}

  /// The logits of the rebuilt pictures, and the codes' divergence from a standard normal.
  std::pair<bt::Tensor, bt::Tensor> forward(const bt::Tensor& x) {
    const std::vector<bt::Tensor> halves = bt::chunk(encoder(x), 2, 1);
    const bt::Tensor& mean = halves[0];
    const bt::Tensor& log_variance = halves[1];
    const bt::Tensor code = mean + bt::exp(log_variance / 2) * bt::randn_like(mean);
    return {decoder(code), bt::sum(bt::square(mean) + bt::exp(log_variance) - log_variance - 1) / 2};
  }

  bt::nn::Sequential& encoder;
  bt::nn::Sequential& decoder;
};

int main(int argc, char** argv) try {
  bt::require(argc == 3 || argc == 4, "usage: example-vae DATA OUT.png [EPOCHS]");
  const bt::data::Examples examples = bt::data::read_dataset(argv[1], {.form = bt::data::Form::GreyPictures}).train;
  bt::require(examples.size() > 0, "{} holds no training set", argv[1]);
  const int64_t height = examples.inputs.size(1);
  const int64_t width = examples.inputs.size(2);

  bt::manual_seed(0);
  Vae model(height * width);
  bt::nn::Adam optimizer(model.parameters());
  bt::data::DataLoader loader(bt::data::Dataset(examples.inputs.flatten(1), {}, {.scale = 1.0 / 255}),
                              {.batch = 128, .shuffle = true});
  const auto loss = [&](const bt::data::Batch& batch) {
    const auto [logits, divergence] = model.forward(batch.x);
    const bt::Tensor misfit =
        bt::nn::binary_cross_entropy_with_logits(logits, batch.x, {.reduction = bt::nn::Reduction::Sum});
    return (misfit + divergence) / batch.x.size(0);
  };
  const auto report = [](const bt::nn::History& history) {
    fmt::print("epoch {}  loss {:.2f}\n", history.epochs.size(), history.epochs.back().training.loss);
    return true;
  };
  bt::nn::train(model, optimizer, loader, loss, {.epochs = argc == 4 ? std::atol(argv[3]) : 10, .on_epoch = report});

  const bt::Tensor drawn = 255 * bt::sigmoid(model.decoder(bt::randn({8, 12, kLatent})));
  bt::data::write_png(argv[2],
                      drawn.reshape({8, 12, height, width}).transpose(1, 2).reshape({8 * height, -1}).to(bt::kUInt8));
} catch (const bt::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
