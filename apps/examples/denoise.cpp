// A U-Net that takes noise off digits, and draws some clean, noisy and restored: example-denoise DATA OUT.png [STEPS]

#include "unet.h"

int main(int argc, char** argv) try {
  bt::require(argc == 3 || argc == 4, "usage: example-denoise DATA OUT.png [STEPS]");
  const bt::Tensor pictures = bt::data::read_dataset(argv[1], {.form = bt::data::Form::GreyPictures}).train.inputs;
  bt::require(pictures.defined() && pictures.size(0) > 12, "{} holds too few training pictures", argv[1]);
  const auto noisy = [](const bt::Tensor& x) { return x + 0.4 * bt::randn_like(x); };

  bt::manual_seed(0);
  UNet model(1, 16, 2);
  bt::nn::Adam optimizer(model.parameters(), {.lr = 3e-3});
  bt::data::DataLoader loader(bt::data::Dataset(pictures[{bt::Slice(12), bt::None}], {}, {.scale = 1.0 / 255}),
                              {.batch = 32, .shuffle = true});
  for (int64_t step = 0; step < (argc == 4 ? std::atol(argv[3]) : 500); ++step) {
    const bt::Tensor clean = loader.next().x;
    optimizer.zero_grad();
    bt::nn::mse_loss(model(noisy(clean)), clean).backward();
    optimizer.step();
  }

  const bt::nn::EvalGuard evaluating(model);
  const bt::Tensor clean = pictures[{bt::Slice(0, 12), bt::None}] / 255;
  const bt::Tensor spoiled = noisy(clean);
  const bt::Tensor restored = model(spoiled);
  fmt::print("squared error {:.3f} before, {:.3f} after\n", bt::nn::mse_loss(spoiled, clean).item(),
             bt::nn::mse_loss(restored, clean).item());
  const bt::Tensor rows = 255 * bt::cat({clean, spoiled, restored}, 2).squeeze(1).clamp(0, 1);
  bt::data::write_png(argv[2], rows.transpose(0, 1).flatten(1).to(bt::kUInt8));
} catch (const bt::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
