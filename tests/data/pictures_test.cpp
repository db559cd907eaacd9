// Colour, the scale of pixels, and picture files as cameras and editors write them.

#include <backtape/data/files.h>

#include <zlib.h>

#include "tests/data/jpeg.h"

namespace backtape::data {
namespace {

Tensor in_colour(const Tensor& grey) { return stack({grey, 255 - grey, zeros_like(grey)}, 1).to(kUInt8); }

std::string png_chunk(const std::string& body) {
  const auto word = [](uLong value) {
    return std::string{static_cast<char>(value >> 24), static_cast<char>(value >> 16), static_cast<char>(value >> 8),
                       static_cast<char>(value)};
  };
  return word(body.size() - 4) + body + word(crc32_z(0, reinterpret_cast<const Bytef*>(body.data()), body.size()));
}

TEST(Colour, IsKeptUnlessAllIsGrey) {
  const auto [grey, labels] = bars(6, 0);
  const Tensor colour = in_colour(grey);
  EXPECT_TRUE(identical(as_inputs(colour), colour));
  EXPECT_TRUE(identical(as_inputs(colour.permute({0, 2, 3, 1}) / 255), colour));
  EXPECT_TRUE(identical(as_inputs(stack({grey, grey, grey}, 3)), grey));

  const TempFolder folder;
  for (int64_t i = 0; i < 6; ++i) {
    folder.write(fmt::format("train/{}/{}.png", i % 2, i), png_bytes(i == 5 ? colour[i].permute({1, 2, 0}) : grey[i]));
    folder.write(fmt::format("val/{}.0/{}.png", i % 2, i), png_bytes(grey[i]));
  }
  folder.write("train/0/notes.txt", "By daylight.");
  std::filesystem::create_directory_symlink(".", folder / "latest");
  int64_t decoded = 0;
  const auto [train, test] = read_dataset(folder.path, {.on_progress = [&](int64_t done, int64_t) { decoded = done; }});
  EXPECT_TRUE(identical(train.inputs[5], colour[5]));
  EXPECT_TRUE(identical(test.inputs, stack({grey, grey, grey}, 1)));
  EXPECT_THAT(test.labels.classes, testing::ElementsAre("0", "1"));
  EXPECT_EQ(decoded, 6);
  EXPECT_EQ(read_dataset(folder.path, {.form = Form::GreyPictures}).train.inputs.shape(), grey.shape());
}

TEST(Folders, MayNameAClassValid) {
  const TempFolder folder;
  for (const char* name : {"valid/1.png", "invalid/2.png"}) folder.write(name, png_bytes(bars(1, 0).x[0]));
  EXPECT_THAT(read_dataset(folder.path).train.labels.classes, testing::ElementsAre("invalid", "valid"));
}

TEST(Pixels, HaveTheScaleOfTheTrainingSet) {
  const Tensor grey = bars(30, 0).x;
  const ReadOptions fractions{.schema = as_examples(grey / 255).schema};
  const Tensor over = grey / 255;
  over[{0, 0, 0}] = 1.001;
  EXPECT_MATCH(as_examples(over, fractions).inputs[Slice(1)], grey[Slice(1)]);
  EXPECT_MATCH(as_examples(grey, fractions).inputs, grey);
  EXPECT_ERROR(as_examples(grey / 25, fractions), "those of the training set from 0 to 1");
  EXPECT_ERROR(as_examples(grey.mT(), fractions), "the shape [10, 12]");

  const Examples dim = as_examples((grey > 127) * 3);
  EXPECT_MATCH(dim.inputs, (grey > 127) * 255);
  EXPECT_MATCH(as_examples(ones_like(grey), {.schema = dim.schema}).inputs, full(grey.shape(), 85));
}

TEST(Pixels, AreNotSeenInPlainFeatures) {
  manual_seed(0);
  const Tensor features = rand({200, 64});
  EXPECT_TRUE(identical(as_inputs(features), features));
  EXPECT_EQ(as_inputs(features > 0.5).dim(), 2);
  EXPECT_TRUE(as_examples(features, {.form = Form::Pictures}).are_pictures());
  EXPECT_FALSE(as_examples(bars(9, 0, 8, 8).x, {.form = Form::Features}).are_pictures());
}

TEST(Jpeg, MayHaveFlawsButNotLackItsPicture) {
  manual_seed(0);
  const std::string jpeg = jpeg_bytes(randint(0, 256, {64, 48, 3}), 6);
  const Tensor clean = parse_picture(jpeg);
  EXPECT_EQ(clean.shape(), Shape(48, 64, 4));
  EXPECT_TRUE(identical(parse_picture(std::string(jpeg).insert(jpeg.size() - 2, 40, '\0')), clean));
  EXPECT_TRUE(identical(parse_picture(std::string(jpeg).insert(2, {-1, -2, 0, 4, 'h', 'i'})), clean));
  EXPECT_EQ(parse_picture(std::string(jpeg).erase(jpeg.size() - 4, 2)).shape(), clean.shape());
  EXPECT_ERROR(parse_picture(jpeg.substr(0, jpeg.size() / 2)), "damaged JPEG");
  EXPECT_ERROR(parse_picture(jpeg.substr(0, jpeg.size() / 2) + "\xFF\xD9"), "damaged JPEG");
}

TEST(Png, KeepsItsStoredPixelsAndRefusesExcess) {
  const std::string png = png_bytes(bars(1, 0).x[0]);
  const std::string start = png.substr(0, 33);
  const std::string rest = png.substr(png.find("IDAT") - 4);
  EXPECT_TRUE(
      identical(parse_picture(start + png_chunk({'g', 'A', 'M', 'A', 0, 1, -122, -96}) + rest), parse_picture(png)));
  const std::string zeros(1 << 20, '\0');
  std::string packed(compressBound(zeros.size()), '\0');
  uLong size = packed.size();
  compress2(reinterpret_cast<Bytef*>(packed.data()), &size, reinterpret_cast<const Bytef*>(zeros.data()), zeros.size(),
            0);
  EXPECT_ERROR(parse_picture(start + png_chunk("IDAT" + packed.substr(0, size))), "too much data");
}

TEST(Augmentation, CropsFromEveryPlaceOfThePaddedPicture) {
  const Tensor picture = arange(1.0, 61.0).reshape({3, 4, 5});
  Generator generator(0);
  const Tensor crops = compose({random_crop(3, 5, 1)})(picture.expand({300, 3, 4, 5}), generator);
  const Tensor padded = pad(picture, {1, 1, 1, 1});
  int64_t matched = 0;
  for (int64_t place = 0; place < 12; ++place) {
    const Tensor part = padded[{Slice(), Slice(place / 3, place / 3 + 3), Slice(place % 3, place % 3 + 5)}];
    const auto count = sum(all((crops == part).flatten(1), 1)).item<int64_t>();
    EXPECT_GT(count, 8) << place;
    matched += count;
  }
  EXPECT_EQ(matched, 300);
  EXPECT_ERROR(random_crop(7, 5, 1)(picture, generator), "does not hold pictures of 7 × 5");
}

}  // namespace
}  // namespace backtape::data
