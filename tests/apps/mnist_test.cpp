#include <backtape/autograd/cpu/table.h>

#include "apps/mnist/commands.h"
#include "tests/apps/command.h"

namespace backtape {
namespace {

using Mnist = AppTest;

TEST_F(Mnist, TrainsSavesAndEvaluatesAlike) {
  const auto trained = mnist("train --data bars --out run --epochs 30 --json").json();
  EXPECT_GT(trained["test_accuracy"], 0.95);
  EXPECT_EQ(trained["test_count"], 70);
  EXPECT_GT(trained["train_seconds"], 0);
  const auto evaluated = mnist("eval --data bars --model run/model.safetensors --json").json();
  EXPECT_EQ(evaluated["test_accuracy"], trained["test_accuracy"]);
  const data::TensorFile file = data::read_safetensors(folder / "run/model.safetensors");
  EXPECT_EQ(file.tensors.size(), 6);
  EXPECT_EQ(file.tensors.at("fc1.weight").shape(), Shape(32, 120));
  EXPECT_EQ(file.tensors.at("fc3.bias").shape(), Shape(3));
}

TEST_F(Mnist, LogsStepsAndEpochsAsPlainLines) {
  const Outcome outcome = mnist("train --data bars --epochs 2 --log-every 3 --hidden 7");
  EXPECT_THAT(outcome.out, testing::ContainsRegex("step 3  loss .*epoch 1/2  loss .* accuracy .*step 6"));
  EXPECT_EQ(outcome.err, "");
}

TEST_F(Mnist, EachRunGetsANewFolderAndNoModelIsOverwrittenUnasked) {
  const std::string first = mnist("train --data bars --epochs 1 --json").json()["model"];
  EXPECT_NE(mnist("train --data bars --epochs 1 --json").json()["model"], first);
  const std::string before = contents_of(folder / first);
  const std::string again = "train --data bars --seed 1 --out " + std::filesystem::path(first).parent_path().string();
  EXPECT_THAT(mnist(again).err, HasSubstr("holds a model already"));
  const Outcome diverged = mnist(again + " --overwrite --lr 1e15 --init-deviation 1");
  EXPECT_EQ(diverged.status, 1);
  EXPECT_THAT(diverged.err, HasSubstr("training stopped"));
  EXPECT_EQ(contents_of(folder / first), before);
  EXPECT_EQ(mnist(again + " --overwrite").status, 0);
  EXPECT_NE(contents_of(folder / first), before);
}

TEST_F(Mnist, WrongUsageExitsWithTwo) {
  for (const char* arguments :
       {"", "fly", "eval", "train --epochs 0", "train --lr nan", "train --hidden 3,x", "train --threads 0",
        "train --recipe best", "train --optimizer lion", "train --data bars --patience 2"}) {
    EXPECT_EQ(mnist(arguments).status, 2) << arguments;
  }
  EXPECT_THAT(mnist("train --optimizer lion").err, HasSubstr("rmsprop"));
  EXPECT_THAT(mnist("train --help").out, HasSubstr("--label-smoothing"));
}

TEST_F(Mnist, BadDataNamesTheFileAndTheCause) {
  const auto failure = [&](const std::string& damage) {
    write_bars(folder);
    const Outcome outcome = shell(damage + "; backtape-mnist train --data bars --json");
    EXPECT_EQ(outcome.status, 1);
    EXPECT_EQ(outcome.out, "");
    return outcome.err;
  };
  EXPECT_THAT(failure("rm bars/train-labels*"),
              HasSubstr("labels that go with bars/train-images-idx3-ubyte are missing"));
  EXPECT_THAT(failure("rm bars/t10k-images*"),
              HasSubstr("images that go with bars/t10k-labels-idx1-ubyte are missing"));
  EXPECT_THAT(failure("truncate -s 999 bars/t10k-images*"), HasSubstr("t10k-images-idx3-ubyte: it is cut short"));
  EXPECT_THAT(failure("cp bars/t10k-labels* bars/train-labels*"), HasSubstr("holds 70 labels"));
  EXPECT_THAT(failure("rm -r bars"), HasSubstr("bars: there is no such"));
  EXPECT_FALSE(std::filesystem::exists(folder / "runs"));
}

TEST_F(Mnist, WithoutDataItSaysHowToSupplyIt) {
  for (const char* command : {"train --offline", "check"}) {
    const Outcome outcome = mnist(command);
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, HasSubstr("--data or MNIST_DIR"));
  }
  EXPECT_EQ(shell("MNIST_DIR=bars backtape-mnist check").status, 0);
  EXPECT_EQ(shell("MNIST_DIR=elsewhere backtape-mnist check --data bars").status, 0);
}

TEST_F(Mnist, CheckPassesForAnyDepthAndForASavedModel) {
  const auto report = mnist("check --data bars --hidden 9,8,7 --json").json();
  EXPECT_EQ(report["rows"].size(), 2 * 4 * 3);
  EXPECT_LT(report["max_relative_error"], 1e-4);
  mnist("train --data bars --out run --epochs 2");
  EXPECT_EQ(mnist("check --data bars --model run/model.safetensors").status, 0);
}

TEST_F(Mnist, CheckFailsOnAPlantedWrongGradient) {
  const std::string path = folder / "bars";
  const char* const arguments[] = {"backtape-mnist", "check", "--data", path.c_str()};
  ASSERT_EQ(mnist::run(4, arguments), 0);
  for (const DType type : {kFloat32, kFloat64}) {
    kernels::Kernels& table = kernels::table().of[type];
    const detail::Override planted(table.unary_gradient[kernels::Unary::relu], table.binary[kernels::Binary::Minimum]);
    EXPECT_EQ(mnist::run(4, arguments), 1);
  }
}

TEST_F(Mnist, CheckFailsOnAnAllZeroReference) {
  mnist("train --data bars --out run --epochs 1");
  data::TensorFile file = data::read_safetensors(folder / "run/model.safetensors");
  file.tensors["fc3.weight"].zero_();
  data::write_safetensors(folder / "dead", file);
  const Outcome outcome = mnist("check --data bars --model dead");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, HasSubstr("proves nothing"));
}

TEST_F(Mnist, EvalRefusesOtherFilesAndOtherData) {
  mnist("train --data bars --out run --epochs 1");
  EXPECT_THAT(mnist("eval --data bars --model run/checkpoint.safetensors").err,
              HasSubstr("not a model that backtape-mnist"));
  data::TensorFile file = data::read_safetensors(folder / "run/model.safetensors");
  file.metadata["hidden"] = "[2000000,2000000]";
  data::write_safetensors(folder / "huge", file);
  EXPECT_THAT(mnist("eval --data bars --model huge").err, HasSubstr("another network"));
  file.metadata["backtape_model"] = "3";
  data::write_safetensors(folder / "newer", file);
  EXPECT_THAT(mnist("eval --data bars --model newer").err, HasSubstr("version 3"));
  write_bars(folder, 9, 9);
  EXPECT_THAT(mnist("eval --data bars --model run/model.safetensors").err, HasSubstr("[12, 10]"));
}

#ifndef BACKTAPE_SANITIZED
TEST_F(Mnist, LearnsFashionMnistAlikeOnAnyNumberOfThreads) {
  for (const int threads : {1, 2, 5}) {
    const auto result =
        mnist(fmt::format("train --dataset fashion-mnist --epochs 3 --threads {0} --out {0} --json", threads)).json();
    EXPECT_GT(result["test_accuracy"], 0.78);
    EXPECT_EQ(result["test_count"], 10000);
    EXPECT_TRUE(contents_of(folder / fmt::format("{}/model.safetensors", threads)) ==
                contents_of(folder / "1/model.safetensors"));
  }
}

TEST_F(Mnist, LearnsMnist) {
  const char* path = std::getenv("MNIST_DIR");
  if (path == nullptr || *path == 0) GTEST_SKIP() << "MNIST_DIR is not set";
  EXPECT_EQ(mnist(fmt::format("check --data '{}'", path)).status, 0);
  EXPECT_GT(mnist(fmt::format("train --data '{}' --json", path)).json()["test_accuracy"], 0.95);
}
#endif

}  // namespace
}  // namespace backtape
