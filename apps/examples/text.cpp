// Learns any text file one character at a time, and writes more like it: example-text FILE [STEPS]

#include <backtape/data/files.h>

#include "transformer.h"

constexpr int64_t kContext = 64;
constexpr int64_t kBatch = 16;

/// A UTF-8 character is its first byte and those that continue it.
std::vector<std::string> characters_of(std::string_view text) {
  std::vector<std::string> characters;
  for (const char byte : text) {
    if ((byte & 0xC0) != 0x80 || characters.empty()) characters.emplace_back();
    characters.back() += byte;
  }
  return characters;
}

int main(int argc, char** argv) try {
  bt::require(argc == 2 || argc == 3, "usage: example-text FILE [STEPS]");
  const int64_t steps = argc == 3 ? std::atol(argv[2]) : 2000;
  std::vector<std::string> alphabet;
  std::map<std::string, int64_t> numbers;
  std::vector<int64_t> text;
  for (const std::string& character : characters_of(bt::data::bytes_of(bt::data::read_bytes(argv[1])))) {
    if (numbers.try_emplace(character, std::ssize(alphabet)).second) alphabet.push_back(character);
    text.push_back(numbers[character]);
  }
  bt::require(std::ssize(text) > kContext, "{} has {} characters, and at least {} are needed", argv[1], text.size(),
              kContext + 1);

  // Each example is a stretch of the text, and its target is that stretch one character on.
  const bt::Tensor tokens = bt::tensor(text);
  const bt::data::Dataset stretches(tokens.numel() - kContext, [&](const bt::Tensor& starts) {
    const bt::Tensor places = starts.unsqueeze(1) + bt::arange(kContext);
    return bt::data::Batch{tokens[places], tokens[places + 1].flatten()};
  });

  bt::manual_seed(0);
  Transformer model(std::ssize(alphabet), kContext, 64, 4, 2);
  bt::data::DataLoader loader(stretches, {.batch = kBatch, .shuffle = true});
  bt::nn::AdamW optimizer(model.parameters(), {.lr = 1e-2});
  bt::nn::Schedule schedule = bt::nn::OneCycleLR(optimizer, steps);
  const auto loss = [&](const bt::data::Batch& batch) { return bt::nn::cross_entropy(model(batch.x), batch.y); };
  const auto report = [&](const bt::nn::Progress& progress) {
    if (progress.step % 100 == 0) fmt::print("step {:4}  loss {:.3f}\n", progress.step, progress.loss);
    return progress.step < steps;
  };
  bt::nn::train(model, optimizer, loader, loss,
                {.epochs = steps, .schedule = &schedule, .clip_norm = 1, .on_step = report});

  const bt::nn::EvalGuard evaluating(model);
  bt::Tensor recent = tokens[bt::Slice(0, 8)];
  fmt::print("\n");
  for (int i = 0; i < 400; ++i) {
    const bt::Tensor next = bt::multinomial(bt::softmax(model(recent.unsqueeze(0))[-1] / 0.7, 0), 1);
    recent = bt::cat({recent, next})[bt::Slice(-kContext)];
    fmt::print("{}", alphabet[next.item<size_t>()]);
  }
  fmt::print("\n");
} catch (const bt::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
