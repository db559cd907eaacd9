#include "tests/support/support.h"

namespace backtape::data {
namespace {

Tensor one_epoch(DataLoader& loader) {
  std::vector<Tensor> seen;
  for (const auto& [x, y] : loader) {
    EXPECT_MATCH(x.flatten(), y / 2);
    seen.push_back(y);
  }
  return cat(seen);
}

Dataset numbered(int64_t count) { return {arange(count).to(kUInt8).unsqueeze(1), arange(count), {.scale = 0.5}}; }

TEST(Loader, KeepsTheLastPartialBatchUnlessTold) {
  DataLoader loader(numbered(25), {.batch = 10});
  EXPECT_EQ(loader.size(), 3);
  EXPECT_MATCH(one_epoch(loader), arange(25));
  DataLoader dropping(numbered(25), {.batch = 10, .drop_last = true});
  EXPECT_MATCH(one_epoch(dropping), arange(20));
}

TEST(Loader, ShufflesAnewEachEpochAndByItsSeedAlone) {
  DataLoader loader(numbered(25), {.batch = 10, .shuffle = true, .seed = 1});
  const Tensor first = one_epoch(loader);
  const Tensor second = one_epoch(loader);
  EXPECT_MATCH(sort(first).values, arange(25));
  EXPECT_FALSE(equal(first, second));

  DataLoader other(numbered(25), {.batch = 10, .shuffle = true});
  other.seek({.seed = 1, .epoch = 1, .batch = 2});
  EXPECT_MATCH(other.next().y, second[Slice(20)]);
}

TEST(Loader, StartsAfreshAfterABrokenEpoch) {
  DataLoader loader(numbered(25), {.batch = 10});
  loader.next();
  EXPECT_MATCH(one_epoch(loader), arange(25));
}

TEST(Loader, RefusesWhatCannotWork) {
  EXPECT_ERROR(DataLoader(numbered(5), {.batch = 0}), "batch size");
  EXPECT_ERROR(DataLoader(numbered(5), {.batch = 6, .drop_last = true}), "do not fill");
  EXPECT_ERROR(Dataset(zeros({3, 2}), zeros({4})), "[4]");
  EXPECT_ERROR(Dataset(zeros({0, 2})), "no examples");
}

TEST(Dataset, AHoldOutSplitsWithoutOverlap) {
  const HoldOut rows(20, 0.25, 3);
  EXPECT_EQ(rows.held_out.numel(), 5);
  EXPECT_MATCH(sort(cat({rows.kept, rows.held_out})).values, arange(20));
  DataLoader loader(numbered(20).subset(rows.held_out), {.batch = 2});
  EXPECT_MATCH(one_epoch(loader), rows.held_out);
}

}  // namespace
}  // namespace backtape::data
