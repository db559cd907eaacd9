// Resuming, predicting, the report, the spiral and the examples, as their users run them.

#include "tests/apps/command.h"

namespace backtape {
namespace {

using Workflow = AppTest;

TEST_F(Workflow, AKilledOrInterruptedRunResumesToTheSameBytes) {
  write_bars(folder, 17, 16);
  const std::string train = "backtape-mnist train --data bars --recipe cnn --epochs 8 --log-every 1 --out ";
  ASSERT_EQ(shell(train + "whole").status, 0);
  // The signal follows a step's line, so it lands anywhere in the next steps or in a checkpoint's writing.
  const std::string stopping = "rm -f pipe; mkfifo pipe; " + train +
                               "{0} --resume >pipe & exec 3<pipe; grep -q -m1 '^step {1} ' <&3; kill -{2} $!; wait $!";
  for (const int step : {2, 6, 12, 15, 30}) shell(fmt::format(fmt::runtime(stopping), "killed", step, "KILL"));
  shell(fmt::format(fmt::runtime(stopping), "interrupted", 3, "INT"));
  EXPECT_TRUE(std::filesystem::exists(folder / "interrupted/checkpoint.safetensors"));
  EXPECT_THAT(mnist("train --data bars --out interrupted --resume --lr 0.5").err, HasSubstr("began with --lr 0.01"));
  EXPECT_EQ(mnist("train --data bars --out interrupted --resume").status, 0);
  EXPECT_EQ(shell(train + "killed --resume").status, 0);
  EXPECT_EQ(shell("cmp whole/model.safetensors killed/model.safetensors && cmp whole/model.safetensors "
                  "interrupted/model.safetensors")
                .status,
            0);
  EXPECT_EQ(mnist("check --data bars --model whole/model.safetensors").status, 0);
}

TEST_F(Workflow, FilesOfVersion1StillOpen) {
  shell("cp -r '" BACKTAPE_SOURCE_DIR "/tests/fixtures/version1' old");
  EXPECT_THAT(mnist("predict --model old/model.safetensors old/data.csv").out,
              testing::StartsWith("old/data.csv:1\tno\t1.0000\nold/data.csv:2\tyes"));
  const data::NamedTensors weights = data::read_safetensors(folder / "old/model.safetensors").tensors;
  EXPECT_EQ(
      shell("rm old/model.*; backtape-mnist train --data old/data.csv --out old --resume --json").json()["epochs"], 30);
  EXPECT_TRUE(identical(data::read_safetensors(folder / "old/model.safetensors").tensors, weights));
}

TEST_F(Workflow, OneBadInputDoesNotLoseTheOthers) {
  mnist("train --data bars --recipe accurate --hidden 16 --out run");
  const auto [pictures, labels] = bars(3, 9);
  for (int i = 0; i < 3; ++i)
    folder.write(fmt::format("mine/={}.png", i), data::png_bytes(data::resized(pictures[i], 60, 50).to(kUInt8)));
  folder.write("mine/blank.png", data::png_bytes(full({9, 9}, 255, kUInt8)));
  folder.write("mine/broken.jpg", "no picture");
  const Outcome outcome =
      mnist("predict --model run/model.safetensors mine absent.png --json --csv out.csv --save-seen seen");
  EXPECT_EQ(outcome.status, 1);
  const auto result = nlohmann::json::parse(outcome.out);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(result["predictions"][i]["label"], labels[i].item<int>());
  EXPECT_GT(result["predictions"][0]["probability"], 0.5);
  EXPECT_EQ(result["predictions"][3]["blank"], true);
  EXPECT_EQ(result["errors"].size(), 2);
  EXPECT_THAT(contents_of(folder / "out.csv"),
              testing::StartsWith(fmt::format("ImageId,Label\n'=0.png,{}\n", labels[0].item())));
  EXPECT_EQ(data::read_picture(folder / "seen/1-=0.seen.png").shape(), Shape(12, 10, 4));

  folder.write("other.csv", "file\nout.csv\nmine/=1.png\n");
  EXPECT_THAT(mnist("predict --model run/model.safetensors other.csv").err, testing::HasSubstr("line 2 names no PNG"));
  folder.write("list.csv", "My pictures; all new\n\nid,file\n1,mine/=1.png\n");
  EXPECT_EQ(mnist("predict --model run/model.safetensors list.csv --json").json()["predictions"][0]["label"],
            labels[1].item<int>());
  EXPECT_EQ(mnist("predict --model run/model.safetensors list.csv --csv list.csv").status, 2);
}

/// A table whose features differ a millionfold in scale, with class names that are markup and formulas.
void write_flowers(const TempFolder& folder) {
  Generator generator(0);
  std::string table = "width,weight,species\n";
  for (int i = 0; i < 150; ++i) {
    const char* const names[] = {"<script>document.title='run'</script>", "=1+1", "iris & co"};
    table += fmt::format("{},{},{}\n", (i % 3 == 1 ? 0.003 : 0.001) + 0.001 * generator.uniform(),
                         (i % 3 == 2 ? 9000 : 5000) + 2000 * generator.uniform(), names[i % 3]);
  }
  folder.write("flowers.csv", table);
}

TEST_F(Workflow, AnyNumericTableTrainsOnAHoldOutSplit) {
  write_flowers(folder);
  const auto trained = mnist("train --data flowers.csv --out run --json").json();
  EXPECT_EQ(trained["held_out"], true);
  EXPECT_EQ(trained["test_accuracy"], 1);
  EXPECT_EQ(mnist("eval --data flowers.csv --model run/model.safetensors --json").json()["test_count"], 30);
  folder.write("new.csv", "weight;width\n6000;0,0035\n10000;0,0015\n");
  EXPECT_EQ(mnist("predict --model run/model.safetensors new.csv --csv out.csv").status, 0);
  EXPECT_EQ(contents_of(folder / "out.csv"), "ImageId,Label\n1,'=1+1\n2,iris & co\n");
}

#ifndef BACKTAPE_SANITIZED
TEST_F(Workflow, TheReportFitsADesktopAndAPhoneAndKeepsNamesAsText) {
  if (shell("chromium --version").status != 0) GTEST_SKIP() << "chromium is not installed";
  write_flowers(folder);
  mnist("train --data flowers.csv --out flowers --epochs 2");
  mnist("train --data bars --out pictures --epochs 3");
  EXPECT_THAT(contents_of(folder / "pictures/history.csv"), testing::ContainsRegex("^epoch,training_loss.*\n3,"));
  folder.write(
      "frames.html",
      R"(<iframe src=flowers/report.html width=360></iframe><iframe src=pictures/report.html width=360></iframe>
    <iframe src=pictures/report.html width=1280></iframe><pre></pre><script>onload = () => {
    for (const {contentDocument: page} of document.querySelectorAll('iframe')) {
      const drawn = page.images.length > 0 && [...page.images].every(image => image.naturalWidth > 0);
      document.querySelector('pre').append(['fits', page.documentElement.scrollWidth <= page.documentElement.clientWidth, 'drawn', drawn,
        'scripts', page.scripts.length, 'sections', page.querySelectorAll('h2').length, 'lines', page.querySelectorAll('polyline').length,
        'named', page.body.innerText.includes('<script>')].join(' ') + ';');
    }}</script>)");
  const Outcome browser = shell(
      fmt::format("chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
                  "--disable-component-update --disable-sync --allow-file-access-from-files --user-data-dir=profile {} "
                  "--dump-dom frames.html",
                  geteuid() == 0 ? "--no-sandbox" : ""));
  EXPECT_THAT(browser.out, HasSubstr(fmt::format("{0} true;{0} false;{0} false;",
                                                 "fits true drawn true scripts 0 sections 7 lines 4 named")));
}

TEST_F(Workflow, TheSpiralsAreLearnedAndDrawn) {
  EXPECT_GT(shell("backtape-spiral --json").json()["accuracy"], 0.99);
  EXPECT_EQ(data::read_picture(folder / "spiral.png").shape(), Shape(640, 640, 4));
  EXPECT_GT(shell("backtape-spiral --arms 4 --classes 2 --json").json()["accuracy"], 0.95);
  EXPECT_EQ(shell("backtape-spiral --arms 2 --classes 3").status, 2);
}
#endif

TEST_F(Workflow, TheSelfCheckingExamplesPass) {
  for (const char* example : {"curve_fit", "custom_op", "gaussian_process", "ode_fit", "physics", "private_training"})
    EXPECT_EQ(shell(fmt::format("example-{}", example)).status, 0) << example;
}

TEST_F(Workflow, TheTransformerLearnsAText) {
  const Outcome outcome = shell("yes 'déjà-vu fox' | head -30 >text; example-text text 40");
  EXPECT_THAT(outcome.out, HasSubstr("déjà-vu fox\ndéjà-vu fox\n"));
  EXPECT_THAT(shell("echo short >text; example-text text").err, HasSubstr("at least 65"));
}

TEST_F(Workflow, TheLlamaLearnsAText) {
  EXPECT_THAT(shell("yes 'a quick fox' | head -30 >text; example-llama text 40").out,
              HasSubstr("a quick fox\na quick fox\n"));
}

TEST_F(Workflow, TheUNetTakesNoiseOffAndDraws) {
  EXPECT_THAT(shell("example-denoise bars restored.png 40").out,
              testing::ContainsRegex(R"(0\.1[0-9]+ before, 0\.0[0-3][0-9] after)"));
  EXPECT_EQ(data::read_picture(folder / "restored.png").shape(), Shape(36, 120, 4));
}

TEST_F(Workflow, TheAutoencoderLearnsAndDraws) {
  const Outcome outcome = shell("example-vae bars drawn.png 20");
  EXPECT_THAT(outcome.out, testing::ContainsRegex("epoch 1  loss 8.*epoch 20  loss [45]"));
  EXPECT_EQ(data::read_picture(folder / "drawn.png").shape(), Shape(96, 120, 4));
}

}  // namespace
}  // namespace backtape
