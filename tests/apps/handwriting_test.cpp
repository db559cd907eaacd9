#include "apps/mnist/handwriting.h"

#include "tests/data/jpeg.h"

namespace backtape::mnist {
namespace {

using namespace data;

/// How much ink each pixel holds, for an L whose top left corner is given.
Tensor letter(int64_t height, int64_t width, int64_t top, int64_t left, int64_t size) {
  Tensor ink = zeros({height, width, 1});
  ink[{Slice(top, top + size), Slice(left, left + size / 8)}] = 1;
  ink[{Slice(top + size - size / 8, top + size), Slice(left, left + size * 5 / 8)}] = 1;
  return ink;
}

Tensor painted(const Tensor& ink, const Literal& pen, const Literal& paper) {
  return ink * tensor(pen) + (1 - ink) * tensor(paper);
}

void expect_the_letter(const Tensor& picture) {
  static const Tensor expected =
      prepare_digit(painted(letter(100, 100, 10, 20, 80), {255, 255, 255, 255}, {0, 0, 0, 255}).to(kUInt8))
          .to(kFloat32);
  const Tensor seen = prepare_digit(picture.to(kUInt8));
  ASSERT_TRUE(seen.defined());
  EXPECT_GT((sum(seen * expected) / norm(seen.to(kFloat32)) / norm(expected)).item(), 0.9);
  EXPECT_EQ(sum(any(seen > 0, 1)).item(), 20);
  EXPECT_NEAR((sum(seen * arange(28)) / sum(seen)).item(), 14, 0.51);
}

TEST(Handwriting, IsTheSameInAnyColourPlaceAndLight) {
  manual_seed(0);
  const Tensor ink = letter(300, 700, 40, 520, 120);
  expect_the_letter(painted(ink, {20, 30, 140, 255}, {250, 245, 230, 255}));
  expect_the_letter(painted(ink, {255, 240, 0, 255}, {255, 255, 255, 255}));
  expect_the_letter(painted(ink, {230, 230, 230, 255}, {30, 80, 50, 255}));
  expect_the_letter(painted(ink, {0, 0, 0, 255}, {0, 0, 0, 0}));
  const Tensor photo = painted(ink, {60, 60, 60, 255}, {240, 240, 240, 255});
  const Tensor light = linspace(0.4, 1, 700).unsqueeze(1) * where(arange(300) < 210, 1.0, 0.6).reshape({-1, 1, 1});
  photo[{Ellipsis, Slice(0, 3)}] *= light + 0.05 * rand({300, 700, 3});
  photo[{Slice(100, 104), Slice(50, 54), Slice(0, 3)}] = 0;  // a speck
  expect_the_letter(photo);
}

TEST(Handwriting, IsTurnedAsItsExifTagSays) {
  const Tensor upright = painted(letter(120, 90, 20, 20, 80), {0, 0, 0}, {255, 255, 255});
  const Tensor turned = upright.transpose(0, 1);
  const Tensor stored[] = {upright, flip(upright, {1}), flip(upright, {0, 1}), flip(upright, {0}),
                           turned,  flip(turned, {0}),  flip(turned, {0, 1}),  flip(turned, {1})};
  for (char tag = 1; tag <= 8; ++tag) expect_the_letter(parse_picture(jpeg_bytes(stored[tag - 1], tag)));
}

TEST(Handwriting, BlankPicturesAreBlank) {
  manual_seed(0);
  const Tensor paper = full({200, 300, 4}, 255.0);
  EXPECT_FALSE(prepare_digit(paper.to(kUInt8)).defined());
  EXPECT_FALSE(prepare_digit(zeros({1, 1, 4}, kUInt8)).defined());
  paper[{Ellipsis, Slice(0, 3)}] = linspace(90, 220, 300).unsqueeze(1) + 6 * randn({200, 300, 1});
  EXPECT_FALSE(prepare_digit(paper.to(kUInt8)).defined());
}

}  // namespace
}  // namespace backtape::mnist
