// The ends of a process's life and of its memory. Each test runs in a process of its own.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "tests/support/support.h"

namespace backtape {
namespace {

void expect_clean_exit(const std::function<void()>& program) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT((alarm(120), program(), std::exit(0)), testing::ExitedWithCode(0), "");
}

/// Uses the threads, their scratch memory, the pool, the generator and the tape.
void train_a_little() {
  nn::Linear layer(200, 201);
  nn::SGD optimizer(layer.parameters());
  sum(layer(rand({300, 200}))).backward();
  optimizer.step();
  if (layer.bias.grad()[0].item() != 300) std::abort();
}

struct TrainsAtItsEnd {
  ~TrainsAtItsEnd() { train_a_little(); }
};

TEST(Process, OpsOutlastEveryOtherDestructor) {
  expect_clean_exit([] {
    const auto with_own = [] {
      static thread_local const TrainsAtItsEnd own;
      train_a_little();
    };
    static const TrainsAtItsEnd last;
    std::atexit(train_a_little);
    with_own();
    std::thread(with_own).join();
  });
}

TEST(Process, AChildCanTrainWhateverItsParentWasDoing) {
  expect_clean_exit([] {
    set_num_threads(3);
    const std::jthread busy([](const std::stop_token& stop) {
      while (!stop.stop_requested()) train_a_little(), empty_cache();
    });
    for (int i = 0; i < 100; ++i) {
      if (fork() == 0) {
        alarm(60);
        train_a_little();
        _exit(kernels::shares_offered() > 0 ? 0 : 1);
      }
      if (int status = 0; wait(&status) < 0 || status != 0) _exit(1);
    }
  });
}

/// The size of the address space, and of the part that is in memory.
std::pair<int64_t, int64_t> bytes_in_use() {
  std::pair<int64_t, int64_t> pages;
  std::ifstream("/proc/self/statm") >> pages.first >> pages.second;
  return {pages.first * getpagesize(), pages.second * getpagesize()};
}

void leave_room_for(int64_t bytes) {
  const auto most = static_cast<rlim_t>(bytes_in_use().first + bytes);
  const rlimit limit{most, most};
  setrlimit(RLIMIT_AS, &limit);
}

TEST(Process, OutOfMemoryThePoolIsFreedAndThenItIsAnError) {
  expect_clean_exit([] {
    set_num_threads(1);
    leave_room_for(128 << 20);
    for (const int64_t megabytes : {96, 64, 80}) zeros({megabytes << 20}, kUInt8);
    if (error_of([] { zeros({1 << 30}); }).find("out of memory") == std::string::npos) _exit(1);
    train_a_little();
  });
}

TEST(Process, WorkersThatHaveNoMemoryDoNotEndIt) {
  for (const int64_t megabytes : {4, 9, 10, 18}) {
    expect_clean_exit([&] {
      set_num_threads(1);
      Tensor x = ones({1 << 20});
      x += 1;
      leave_room_for(megabytes << 20);
      set_num_threads(4);
      x += 1;
      if (x[-1].item() != 3) _exit(1);
    });
  }
}

TEST(Process, EmptyCacheReturnsSmallBlocksToTheSystem) {
  expect_clean_exit([] {
    const int64_t before = bytes_in_use().second;
    Tensors blocks;
    for (int i = 0; i < 5000; ++i) blocks.push_back(ones({5000}));
    blocks.erase(blocks.begin(), blocks.end() - 1);
    empty_cache();
    if (bytes_in_use().second - before > 30 << 20) _exit(1);
  });
}

}  // namespace
}  // namespace backtape
