// One small dataset in each form that people bring. All must give the same tensors.

#include <backtape/data/files.h>

#include "tests/support/support.h"

namespace backtape::data {
namespace {

struct CsvStyle {
  std::string separator = ",";
  std::string line_end = "\n";
  std::string before{};
  bool header = true;
  bool label_last = false;
  bool index = false;
  std::string (*pixel)(int64_t) = [](int64_t value) { return std::to_string(value); };
  std::string (*label)(int64_t) = [](int64_t value) { return std::to_string(value); };
};

std::string csv_of(const Batch& set, const CsvStyle& style) {
  std::string text = style.before;
  const auto add_row = [&](const std::string& index, const std::string& label, const std::vector<std::string>& cells) {
    text += (style.index ? index + style.separator : "") + (style.label_last ? "" : label + style.separator);
    for (const std::string& cell : cells) text += cell + (&cell == &cells.back() ? "" : style.separator);
    text += (style.label_last ? style.separator + label : "") + style.line_end;
  };
  std::vector<std::string> cells;
  for (int64_t i = 0; i < set.x[0].numel(); ++i) cells.push_back(fmt::format("pixel{}", i));
  if (style.header) add_row("", "Label", cells);
  for (int64_t row = 0; row < set.x.size(0); ++row) {
    std::ranges::transform(set.x[row].to_vector<int64_t>(), cells.begin(), style.pixel);
    add_row(std::to_string(row), style.label(set.y[row].item<int64_t>()), cells);
  }
  return text;
}

struct Forms : testing::Test {
  /// `write(folder's name, "train" or "test", set)` stores one of the two sets.
  void expect_same(const std::function<void(const std::string&, const std::string&, const Batch&)>& write,
                   const std::string& inner = "") {
    const std::string name = std::to_string(++forms);
    std::filesystem::create_directory(folder / name);
    write(name + "/", "train", train);
    write(name + "/", "test", test);
    const Splits splits = read_dataset(folder / name + inner);
    for (const auto& [found, expected] : {std::pair(splits.train, train), {splits.test, test}}) {
      EXPECT_TRUE(identical(found.inputs, expected.x)) << "form " << name;
      EXPECT_TRUE(identical(found.labels.indices, expected.y)) << "form " << name;
    }
  }
  /// The patterns hold {0} for the set's name.
  void expect_same_idx(const std::string& images, const std::string& labels, std::uint8_t code = 0x08,
                       const std::string& inner = "") {
    expect_same(
        [&](const std::string& root, const std::string& set_name, const Batch& set) {
          folder.write(root + fmt::format(fmt::runtime(images), set_name), gzipped(idx_bytes(set.x, code)));
          folder.write(root + fmt::format(fmt::runtime(labels), set_name), idx_bytes(set.y, code));
        },
        inner);
  }
  void expect_same_csv(const CsvStyle& style) {
    expect_same([&](const std::string& root, const std::string& name, const Batch& set) {
      folder.write(root + "mnist_" + name + ".csv", csv_of(set, style));
    });
  }

  TempFolder folder;
  Batch train = bars(30, 1, 9, 9);
  Batch test = bars(12, 2, 9, 9);
  int forms = 0;
};

TEST_F(Forms, Idx) {
  for (const int code : {0x08, 0x0B, 0x0C, 0x0D, 0x0E})
    expect_same_idx("{}-images-idx3-ubyte", "{}-labels-idx1-ubyte.gz", code);
  expect_same_idx("{}-IMAGES.IDX3-UBYTE", "{}-Labels.idx1-ubyte");
  expect_same_idx("MNIST/raw/{}-images-idx3-ubyte.gz", "MNIST/raw/{}-labels-idx1-ubyte");
  expect_same_idx("{0}-images-idx3-ubyte/{0}-images.idx3-ubyte", "{0}-labels-idx1-ubyte/{0}-labels-idx1-ubyte");
  expect_same_idx("{}-images-idx3-ubyte", "{}-labels-idx1-ubyte", 0x08, "/train-images-idx3-ubyte");
}

TEST_F(Forms, QmnistAndEmnist) {
  expect_same([&](const std::string& root, const std::string& name, const Batch& set) {
    folder.write(root + "qmnist-" + name + "-images-idx3-ubyte", idx_bytes(set.x));
    folder.write(root + "qmnist-" + name + "-labels-idx2-int",
                 idx_bytes(cat({set.y.unsqueeze(1), randint(0, 9999, {set.y.numel(), 7})}, 1), 0x0C));
  });
  expect_same([&](const std::string& root, const std::string& name, const Batch& set) {
    folder.write(root + "emnist-letters-" + name + "-images-idx3-ubyte", idx_bytes(set.x.mT()));
    folder.write(root + "emnist-letters-" + name + "-labels-idx1-ubyte", idx_bytes(set.y + 1));
    folder.write(root + "emnist-letters-mapping.txt", "1 65 97\n");
  });
  EXPECT_THAT(read_dataset(folder / "2").test.labels.classes, testing::ElementsAre("A", "B", "C"));
  std::filesystem::copy(folder / "1", folder / "2");
  EXPECT_ERROR(read_dataset(folder / "2"), "several datasets; name one of");
}

TEST_F(Forms, Tables) {
  for (const bool header : {true, false}) {
    expect_same_csv({.header = header});
    expect_same_csv(
        {.separator = "\t", .line_end = "\r\n\r\n", .before = "\xEF\xBB\xBF", .header = header, .label_last = true});
    expect_same_csv({.separator = ", ",
                     .line_end = ",,\r",
                     .before = "Digits, exported 2027-01-02\n,,,\n",
                     .header = header,
                     .index = true});
    expect_same_csv({.separator = " ", .header = header, .pixel = [](int64_t value) {
                       return fmt::format("{:.18e}", 1.0 * value);
                     }});
    expect_same_csv(
        {.header = header,
         .pixel = [](int64_t value) { return fmt::format("\"{}\"", value); },
         .label = [](int64_t value) { return std::array<std::string, 3>{"ant", R"("bee, ""busy""")", "cat"}[value]; }});
    expect_same_csv(
        {.separator = ";",
         .header = header,
         .pixel = [](int64_t value) { return fmt::format("{},{:04}", value / 255, value % 255 * 10000 / 255); },
         .label = [](int64_t value) { return fmt::format("{},0", value); }});
  }
  expect_same([&](const std::string& root, const std::string& name, const Batch& set) {
    std::string wide = "\xFF\xFE";
    for (const char letter : csv_of(set, {.separator = "\t"})) wide += {letter, '\0'};
    folder.write(root + name + ".TSV.gz", gzipped(wide));
  });
}

TEST_F(Forms, KagglesUnlabelledTestFileIsNoTestSet) {
  folder.write("train.csv", "id,a,b,target\n1,0.5,7,0\n2,1.5,8,1\n");
  folder.write("test.csv", "id,a,b\n3,2.5,9\n4,0.5,7\n");
  folder.write("sample_submission.csv", "id,target\n3,0\n4,0\n");
  const Splits splits = read_dataset(folder.path);
  EXPECT_MATCH(splits.train.inputs, tensor({{0.5, 7.0}, {1.5, 8.0}}));
  EXPECT_EQ(splits.test.size(), 0);
  EXPECT_MATCH(read_examples(folder / "test.csv", {.features = 2}).inputs, tensor({{2.5, 9.0}, {0.5, 7.0}}));
}

TEST_F(Forms, NumPyArrays) {
  expect_same([&](const std::string& root, const std::string& name, const Batch& set) {
    write_npy(folder / root + "X_" + name + ".npy", set.x.flatten(1) / 255);
    write_npy(folder / root + "y_" + name + ".npy", one_hot(set.y).to(kFloat64));
  });
  expect_same([&](const std::string& root, const std::string& name, const Batch& set) {
    write_npz(folder / root + "kmnist-" + name + "-imgs.npz", {{"arr_0", set.x.unsqueeze(3)}}, true);
    write_npz(folder / root + "kmnist-" + name + "-labels.npz", {{"arr_0", set.y}});
  });
  for (const char* inner : {"", "/mnist.npz"}) {
    expect_same(
        [&](const std::string& root, const std::string& /*name*/, const Batch& /*set*/) {
          write_npz(folder / root + "mnist.npz",
                    {{"x_train", train.x}, {"y_train", train.y.to(kUInt8)}, {"x_test", test.x}, {"y_test", test.y}});
        },
        inner);
  }
}

TEST_F(Forms, FoldersOfPictures) {
  expect_same([&](const std::string& root, const std::string& name, const Batch& set) {
    for (int64_t i = 0; i < set.y.numel(); ++i)
      folder.write(fmt::format("{}{}ing/{}/{}.PNG", root, name, set.y[i].item(), i), png_bytes(set.x[i]));
    folder.write(root + name + "ing/0/.DS_Store", "litter");
  });
  EXPECT_EQ(read_dataset(folder / "1/testing").train.size(), 12);
  folder.write("1/training/2/notes.doc", "not a picture");
  EXPECT_ERROR(read_dataset(folder / "1"), "notes.doc: it is not a PNG or JPEG");
}

TEST(Table, FindsTheLabelOrAsks) {
  EXPECT_THAT(parse_table("5.1,3.5,setosa\n6.3,2.9,virginica\n").labels.classes,
              testing::ElementsAre("setosa", "virginica"));
  EXPECT_MATCH(parse_table("0.5,1,10\n0.7,2,9\n").labels.indices, tensor({1, 0}));
  EXPECT_MATCH(parse_table("a;Class;b\n1,5;x;TRUE\n2;y;false\n").inputs, tensor({{1.5, 1.0}, {2.0, 0.0}}));
  EXPECT_MATCH(parse_table(",0,1,2\n0,0.5,0.25,1\n1,0.75,0.5,0\n").inputs, tensor({{0.5, 0.25}, {0.75, 0.5}}));
  EXPECT_MATCH(parse_table("\"a\",\"b\",\"kind\"\n\"1\",5,6,\"x\"\n\"2\",7,8,\"y\"\n").inputs,
               tensor({{5, 6}, {7, 8}}));
  EXPECT_MATCH(parse_table(",a,,b,kind\n,1,,2,x\n,3,,4,y\n").inputs, tensor({{1, 2}, {3, 4}}));
  EXPECT_EQ(parse_table("1,2,caf\u00e9\n3,4,cafe\u0301\n").labels.classes.size(), 1);
  EXPECT_ERROR(parse_table("0.5,70\n0.6,81\n0.7,95\n"), "neither the first nor the last");
  EXPECT_ERROR(parse_table("1,2,3\n4,5,6\n"), "both the first and the last column");
  EXPECT_MATCH(parse_table("1,2,3\n4,5,6\n", "LAST").inputs, tensor({{1, 2}, {4, 5}}));
  EXPECT_ERROR(parse_table("a,b\n1,2\n", "c"), "no column named \"c\"");
}

TEST(Table, NeverDropsOrMisreadsARowInSilence) {
  const auto with_row = [](const std::string& row, bool is_first = false) {
    const std::string good = "x;1;2;3\r\ny;4;5;6\r\n\r\nx;7;8;9\r\n";
    return error_of([&] { parse_table("label;a;b;c\r\n" + (is_first ? row + "\r\n" + good : good + row)); });
  };
  EXPECT_THAT(with_row("x;1;2"), HasSubstr("line 6 has 3 cells"));
  EXPECT_THAT(with_row("x;1", true), HasSubstr("line 2 has 2 cells"));
  EXPECT_THAT(with_row("x;1;2;3;4"), HasSubstr("line 6 has 5 cells"));
  EXPECT_THAT(with_row("x;1;;3"), HasSubstr("line 6, column 3 (\"b\"), is missing"));
  EXPECT_THAT(with_row("x;n/a;?;3", true), HasSubstr("\"n/a\" on line 2"));
  EXPECT_THAT(with_row("x;NA;NA;NA", true), HasSubstr("\"NA\" on line 2"));
  EXPECT_THAT(with_row("x;1;nan;3"), HasSubstr("not a finite number"));
  EXPECT_THAT(with_row(";1;2;3"), HasSubstr("line 6 has no label"));
  EXPECT_THAT(with_row("0.5;1;2;3"), HasSubstr("is not a class"));
  EXPECT_THAT(with_row("x;1,234;2;3"), HasSubstr("thousands separator"));
  EXPECT_THAT(with_row("x;1,5;1.234;3"), HasSubstr("both points and commas"));
  EXPECT_THAT(with_row("caf\xE9;1;2;3"), HasSubstr("not UTF-8"));
  EXPECT_THAT(with_row("\"x;1;2;3"), HasSubstr("unclosed quote"));
  EXPECT_ERROR(parse_table("Cat,1,2\ncat,3,4\n"), "only in letter case");
  EXPECT_ERROR(parse_table("1,oops,3,x\n4,5,6,y\n7,8,9,x\n"), "\"oops\" on line 1");
  EXPECT_ERROR(parse_table("x,NA,NA\ny,1,2\nx,3,4\n"), "\"NA\" on line 1");
  EXPECT_ERROR(parse_table(""), "no rows");
}

TEST(Augmentation, ShiftsEachPictureWholeAndWithinItsLimit) {
  const Tensor x = zeros({400, 2, 5, 7});
  x[{Ellipsis, 2, 3}] = 1;
  Generator generator(0);
  const Tensor shifted = random_shift(1)(x, generator);
  EXPECT_TRUE(equal(shifted[{Slice(), 0}], shifted[{Slice(), 1}]));
  EXPECT_MATCH(mean(shifted, {0, 1}), pad(full({3, 3}, 1.0 / 9), {2, 2, 1, 1}), 0.05);
  const Tensor flipped = random_flip()(arange(2.0).expand({400, 1, 2}), generator);
  EXPECT_MATCH(mean(flipped, 0), full({1, 2}, 0.5), 0.08);
}

TEST(Spiral, FollowsItsFormula) {
  const auto [points, classes] = spiral({.arms = 4, .classes = 2});
  EXPECT_MATCH(norm(points, 2, 1).reshape({4, 120}), ((arange(120) + 1) / 120).expand({4, 120}));
  EXPECT_MATCH(classes[Slice(None, None, 120)], tensor({0, 1, 0, 1}));
  EXPECT_NEAR(std::atan2(points[{239, 0}].item(), points[{239, 1}].item()), M_PI / 2 + 0.05, 0.051);
}

}  // namespace
}  // namespace backtape::data
