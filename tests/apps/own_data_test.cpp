// The trainer on tables and pictures of its users' own, and what it does to their files.

#include <backtape/data/files.h>

#include "tests/apps/command.h"

namespace backtape {
namespace {

struct OwnData : AppTest {
  /// Whoever is a woman and came in the second half of a minute survives.
  OwnData() {
    std::string table = "PassengerId,Survived,Name,Sex,Time,Fare\n";
    for (int i = 0; i < 240; ++i) {
      const bool is_late = i % 3 > 0;
      table += fmt::format("{},{},\"Doe, No. {}\",{},{},{}\n", i + 1, i % 2 == 0 && is_late ? 1 : 0, i,
                           i % 2 == 0 ? "female" : "male", 1'700'000'000 + (is_late ? 40 : 0) + i % 17,
                           i % 7 == 0 ? "" : std::to_string(i % 11));
    }
    folder.write("people.csv", table);
  }
};

TEST_F(OwnData, ARealTableTrainsAndPredictsByOneEncoding) {
  const Outcome trained = mnist("train --data people.csv --label Survived --out run --json");
  EXPECT_EQ(trained.json()["test_accuracy"], 1);
  EXPECT_THAT(trained.err,
              testing::ContainsRegex("PassengerId.*ids.*Name.*left out.*Sex.*one-hot.*Fare.*missing.*mean"));
  EXPECT_EQ(mnist("eval --data people.csv --model run/model.safetensors --json").json()["test_count"], 48);
  folder.write("new.csv", "Fare;PassengerId;Sex;Time;Survived\n;892;Female;1700000050;\n3;893;child;1700000001;\n");
  EXPECT_THAT(mnist("predict --model run/model.safetensors new.csv --csv out.csv").err,
              HasSubstr("\"child\" on line 3"));
  EXPECT_EQ(contents_of(folder / "out.csv"), "ImageId,Label\n892,1\n893,0\n");
  EXPECT_LT(mnist("train --data people.csv --label Survived --ignore sex,time --json").json()["test_accuracy"], 0.9);
}

TEST_F(OwnData, WhatIsNoClassificationIsRefused) {
  std::string prices = "size,target\n";
  for (int i = 0; i < 100; ++i) prices += fmt::format("{}.5,{}\n", i, 1000 * (i * i / 150));
  EXPECT_THAT(mnist("train --data " + folder.write("prices.csv", prices)).err, HasSubstr("is a classifier"));
  EXPECT_THAT(mnist("train --data " + folder.write("one.csv", "a,label\n1,x\n2,x\n")).err,
              HasSubstr("nothing to learn"));
}

TEST_F(OwnData, EveryRecipeTellsColoursApart) {
  manual_seed(0);
  const Tensor kinds = arange(120) - 2 * floor(arange(120) / 2).to(kInt64);
  const Tensor pictures = (index_select(tensor({{200, 40, 40}, {40, 122, 38}}), 0, kinds).reshape({-1, 1, 1, 3}) +
                           randint(0, 30, {120, 16, 18, 1}))
                              .to(kUInt8);
  data::write_npz(folder / "colours.npz", {{"x", pictures}, {"y", kinds}});
  data::write_png(folder / "green.png", pictures[1]);
  for (const std::string recipe : {"classic", "accurate", "cnn", "table"}) {
    const auto trained = mnist(fmt::format(
        "train --data colours.npz --recipe {0} --hidden 8 --batch 8 --epochs 8 --flip --out {0} --json", recipe));
    EXPECT_EQ(trained.json()["test_accuracy"], 1) << recipe;
    const auto predicted =
        mnist(fmt::format("predict --model {}/model.safetensors green.png --save-seen . --json", recipe));
    EXPECT_EQ(predicted.json()["predictions"][0]["label"], 1) << recipe;
  }
  EXPECT_TRUE(identical(data::read_picture(folder / "1-green.seen.png"), data::read_picture(folder / "green.png")));
}

TEST_F(OwnData, TheDefaultRecipeLearnsDimPicturesAndInkOnWhite) {
  const auto [pictures, labels] = bars(600, 0, 30, 30);
  for (const Tensor& pixels : {(pictures > 127) * 3, 255 - pictures.to(kInt64)}) {
    data::write_npz(folder / "own.npz", {{"x", pixels}, {"y", labels}});
    EXPECT_GT(mnist("train --data own.npz --batch 20 --json").json()["test_accuracy"], 0.95);
  }
}

TEST_F(OwnData, ARunOfVersion1GoesOnWithItsDataAsItReadIt) {
  const auto [pictures, labels] = bars(30, 0);
  const Tensor colours = stack({pictures, pictures, zeros_like(pictures)}, 3);
  for (int64_t i = 0; i < 30; ++i)
    folder.write(fmt::format("colours/{}/{}.png", labels[i].item(), i), data::png_bytes(colours[i]));
  ASSERT_EQ(mnist("train --data colours --as grey --out run --epochs 2").status, 0);
  data::TensorFile checkpoint = data::read_safetensors(folder / "run/checkpoint.safetensors");
  ASSERT_EQ(checkpoint.metadata.erase("the model's version"), 1);
  data::write_safetensors(folder / "run/checkpoint.safetensors", checkpoint);
  EXPECT_THAT(mnist("train --data colours --out run --resume").out, testing::ContainsRegex("shape .12, 10.*Saved"));
  EXPECT_THAT(mnist("train --data bars --out run --resume").err, HasSubstr("cannot go on with other data"));
}

TEST_F(OwnData, PredictionsGoThroughLinksAndPipesAndKeepTheirMode) {
  mnist("train --data people.csv --label Survived --out run --epochs 1");
  const std::string predict = "backtape-mnist predict --model run/model.safetensors people.csv --csv ";
  EXPECT_EQ(
      shell("touch real; chmod 600 real; ln -s real link; " + predict + "link >/dev/null; stat -c %a%F real link").out,
      "600regular file\n777symbolic link\n");
  EXPECT_EQ(shell("mkfifo pipe; " + predict + "pipe & cmp pipe real && test -p pipe").status, 0);
  EXPECT_THAT(shell(predict + "link >/dev/full").err, HasSubstr("cannot write"));
}

TEST_F(OwnData, ARunsFolderIsItsAloneAndKeepsItsSettingsFromTheStart) {
  const std::string train = "backtape-mnist train --data people.csv --label Survived --out ";
  const std::string flags = " --hidden 7 --batch 1 --epochs 02 ";
  EXPECT_THAT(shell("mkdir busy; flock busy " + train + "busy").err, HasSubstr("in use by another run"));
  // The pipe's reader is gone, so the first step's line kills the run.
  shell(train + "killed" + flags + "--log-every 1 | grep -q -m1 '^Training'");
  EXPECT_EQ(
      shell(train + "killed --resume && " + train + "whole" + flags + "&& cmp whole/model.* killed/model.*").status, 0);
  EXPECT_FALSE(std::filesystem::exists(folder / "whole/settings.safetensors"));
}

TEST_F(OwnData, TheCommandLineMeansWhatItSays) {
  EXPECT_EQ(mnist("train --data bars --epochs 010 --json").json()["epochs"], 10);
  EXPECT_THAT(mnist("trian").err, HasSubstr("trian"));
  EXPECT_THAT(mnist("train --data bars --epochs 1 --as FEATURES").out, HasSubstr("shape [120]"));
}

}  // namespace
}  // namespace backtape
