// Teaches a small Llama the bytes of a file, and goes on from their start: example-llama FILE [STEPS]

#include "llama.h"

int main(int argc, char** argv) try {
  bt::require(argc == 2 || argc == 3, "usage: example-llama FILE [STEPS]");
  constexpr int64_t kContext = 64;
  const int64_t steps = argc == 3 ? std::atol(argv[2]) : 2000;
  const bt::Tensor stretches = bt::data::read_bytes(argv[1]).unfold(0, kContext + 1, 1);

  bt::manual_seed(0);
  bt::nn::Sequential model = llama(256, 64, 2);
  bt::nn::AdamW optimizer(model.parameters(), {.lr = 1e-2});
  bt::nn::Schedule schedule = bt::nn::OneCycleLR(optimizer, steps);
  for (int64_t step = 0; step < steps; ++step) {
    const bt::Tensor batch = stretches[bt::randint(0, stretches.size(0), {16})];
    optimizer.zero_grad();
    bt::nn::cross_entropy(model(batch.narrow(1, 0, kContext)).mT(), batch.narrow(1, 1, kContext)).backward();
    optimizer.step();
    schedule.step();
  }

  const bt::nn::EvalGuard evaluating(model);
  bt::Tensor text = stretches[0];
  for (int i = 0; i < 300; ++i) {
    const bt::Tensor logits = model(text[{bt::None, bt::Slice(-kContext)}])[{0, -1}];
    text = bt::cat({text, (logits / 0.5).softmax(0).multinomial(1)});
  }
  for (const std::uint8_t byte : text[bt::Slice(kContext + 1)].to_vector<std::uint8_t>()) std::putchar(byte);
  std::putchar('\n');
} catch (const bt::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
