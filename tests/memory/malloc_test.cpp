// Counts the calls to glibc's allocator, on all threads.

#include <atomic>
#include <future>

#include "tests/support/support.h"

namespace {
std::atomic<int64_t> calls = 0;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* block, size_t size);
void* __libc_memalign(size_t alignment, size_t size);

void* malloc(size_t size) noexcept { return ++calls, __libc_malloc(size); }
void* calloc(size_t count, size_t size) noexcept { return ++calls, __libc_calloc(count, size); }
void* realloc(void* block, size_t size) noexcept { return ++calls, __libc_realloc(block, size); }
void* aligned_alloc(size_t alignment, size_t size) noexcept { return ++calls, __libc_memalign(alignment, size); }
int posix_memalign(void** block, size_t alignment, size_t size) noexcept {
  *block = aligned_alloc(alignment, size);
  return *block == nullptr ? ENOMEM : 0;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace backtape {
namespace {

/// The calls that the training loop makes in the middle of its second epoch.
int64_t calls_in_warm_steps(nn::Sequential& model, const char* optimizer_name, const Shape& image) {
  const auto [pictures, labels] = bars(1000, 1, 28, 28);
  data::DataLoader loader(data::Dataset(pictures.reshape(image.inserted(0, -1)), labels, {.scale = 1.0 / 255}),
                          {.batch = 100, .shuffle = true});
  nn::Optimizer optimizer = nn::make_optimizer(optimizer_name, model.parameters());
  int64_t start = 0;
  int64_t made = -1;
  const auto step = [&](const data::Batch& batch) {
    const Tensor logits = model(batch.x);
    return nn::StepResult(nn::cross_entropy(logits, batch.y), logits);
  };
  const auto count = [&](const nn::Progress& progress) {
    if (progress.step == 11) start = calls;
    if (progress.step == 19) made = calls - start;
    return true;
  };
  nn::train(model, optimizer, loader, step, {.epochs = 2, .on_step = count});
  EXPECT_GT(start, 0);
  return made;
}

TEST(Memory, AWarmStepNeverCallsMalloc) {
  for (const char* optimizer : {"sgd", "adam"}) {
    nn::Sequential model{nn::Linear(784, 32), nn::ReLU(), nn::Linear(32, 16), nn::ReLU(), nn::Linear(16, 10)};
    EXPECT_EQ(calls_in_warm_steps(model, optimizer, {784}), 0) << optimizer;
  }
}

TEST(Memory, NorDoesAWarmConvolutionalStep) {
  nn::Sequential model{nn::Conv2d(1, 8, 5, {.padding = 1}),
                       nn::MaxPool2d(2),
                       nn::BatchNorm2d(8),
                       nn::ReLU(),
                       nn::Conv2d(8, 8, 3),
                       nn::Flatten(),
                       nn::Dropout(),
                       nn::LayerNorm(968),
                       nn::Linear(968, 10)};
  EXPECT_EQ(calls_in_warm_steps(model, "adamw", {1, 28, 28}), 0);
}

TEST(Memory, NorDoesAnyOtherLayerOrLoss) {
  const Tensor x = randn({6, 4, 8}).requires_grad_();
  const Tensor labels = randint(0, 4, {6, 8});
  const Tensor padding = zeros({4, 6}, kBool);
  const Tensor causal = triu(ones({6, 6}, kBool), 1);
  const Tensor weight = ones({4});
  const nn::RecurrentOptions deep{.num_layers = 2, .batch_first = true, .dropout = 0.1, .bidirectional = true};
  nn::LSTM lstm(8, 3, deep);
  nn::GRU gru(8, 3, deep);
  nn::MultiheadAttention attention(8, 2, {.dropout = 0.1});
  nn::Embedding embedding(4, 5, {.padding_idx = 0});
  nn::Sequential signal{nn::Conv1d(4, 4, 3, {.groups = 4}), nn::AvgPool1d(3), nn::MaxPool1d(2), nn::GELU(),
                        nn::LogSoftmax(1)};
  const std::vector<std::function<Tensor()>> passes = {
      [&] { return lstm(x, lstm(x).state).output; },
      [&] { return gru(x).state; },
      [&] { return attention(x); },
      [&] { return attention(x, 2 * x, x, {padding, causal}); },
      [&] { return embedding(labels); },
      [&] { return signal(x); },
      [&] { return nn::cross_entropy(x, labels, {.weight = weight, .ignore_index = 1, .label_smoothing = 0.1}); },
      [&] { return nn::binary_cross_entropy_with_logits(x, sigmoid(x)) + nn::huber_loss(x, -x); },
      [&] { return nn::multi_margin_loss(x[0], labels[{Slice(0, 4), 0}]); },
      [&] { return stack({pad(var(x), {}), norm(x, 3), logsumexp(cat({x, x}))}); }};
  for (size_t i = 0; i < passes.size(); ++i) {
    for (int warm_up = 0; warm_up < 3; ++warm_up) sum(passes[i]()).backward();
    const int64_t before = calls;
    sum(passes[i]()).backward();
    EXPECT_EQ(calls - before, 0) << i;
  }
}

TEST(Memory, NorDoesAWarmCompiledFunction) {
  nn::Sequential model{nn::Linear(8, 300), nn::BatchNorm(300), nn::GELU(), nn::Dropout(), nn::Linear(300, 4)};
  const auto loss = compile([](nn::Sequential& net, const Tensor& x, const Tensor& labels, double weight) {
    const Tensor logits = net(x);
    return std::pair(weight * nn::cross_entropy(logits, labels) + mean(square(logits - 1)),
                     sin(logits[0][1]) * logits[1]);
  });
  const Tensor x = randn({50, 8});
  const Tensor labels = randint(0, 4, {50});
  for (const bool uses_both : {true, false}) {
    const auto step = [&] {
      const auto [first, second] = loss(model, x, labels, 0.5);
      (uses_both ? first + sum(second) : first).backward();
    };
    for (int warm_up = 0; warm_up < 4; ++warm_up) step();
    const int64_t before = calls;
    step();
    EXPECT_EQ(calls - before, 0) << uses_both;
  }
}

TEST(Memory, ALongTapeGoesBackToTheSystem) {
  const auto record_and_drop = [] {
    Tensor x = leaf(1.0);
    for (int i = 0; i < 200'000; ++i) x = x * 1.0;
  };
  record_and_drop();
  const int64_t before = calls;
  record_and_drop();
  EXPECT_LT(calls - before, 5);
  EXPECT_GT(memory_cached(), 40 << 20);
  empty_cache();
  EXPECT_EQ(memory_cached(), 0);
}

TEST(Memory, TensorsHandedBetweenThreadsAreRecycled) {
  const auto hand_over = [] {
    return std::async(std::launch::async,
                      [] {
                        std::vector<Tensor> made(2000);
                        for (Tensor& one : made) one = zeros({1000});
                        return made;
                      })
        .get();
  };
  for (int i = 0; i < 8; ++i) hand_over();
  const int64_t before = calls;
  hand_over();
  EXPECT_LT(calls - before, 50);  // the thread and the vector, not the tensors
}

TEST(Memory, ThePoolStaysCappedWhileShapesChange) {
  empty_cache();
  constexpr int64_t kLargest = 8'000'000;
  for (int64_t size = 1000; size < kLargest; size += size / 20) zeros({size});
  EXPECT_LT(memory_cached(), kLargest * 2 * 4 + (32 << 20));
  empty_cache();
  EXPECT_EQ(memory_cached(), 0);
}

}  // namespace
}  // namespace backtape
