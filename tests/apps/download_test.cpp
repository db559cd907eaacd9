#include "apps/mnist/download.h"

#include <httplib.h>

#include "tests/apps/command.h"

namespace backtape {
namespace {

/// Mirrors on this machine: a good one, one that was tampered with, and one that breaks off.
struct Download : AppTest {
  Download() {
    server.Get("/good/.*",
               [](const auto&, auto& response) { response.set_content(gzipped("digits"), "application/gzip"); });
    server.Get("/tampered/.*",
               [](const auto&, auto& response) { response.set_content(gzipped("malice"), "application/gzip"); });
    server.Get("/cut/.*", [](const auto&, auto& response) {
      response.set_content(gzipped("digits").substr(0, 12), "application/gzip");
    });
    root = fmt::format("http://127.0.0.1:{}/", server.bind_to_any_port("127.0.0.1"));
    listener = std::thread([this] { server.listen_after_bind(); });
    while (!server.is_running()) std::this_thread::yield();
    setenv("no_proxy", "127.0.0.1", 1);
  }
  ~Download() override {
    server.stop();
    listener.join();
  }

  httplib::Server server;
  std::thread listener;
  std::string root;
  mnist::RemoteFile file{"file.gz", mnist::sha256("digits")};
};

TEST_F(Download, TakesTheFirstMirrorWithTheRightSum) {
  mnist::download(file, {root + "absent", root + "tampered", root + "cut", root + "good"}, folder / "cache");
  EXPECT_EQ(contents_of(folder / "cache/file.gz"), gzipped("digits"));
}

TEST_F(Download, NothingUnverifiedEntersTheCache) {
  const std::string message =
      error_of([&] { mnist::download(file, {root + "absent", root + "tampered", root + "cut"}, folder / "cache"); });
  EXPECT_THAT(message,
              testing::ContainsRegex("absent/file.gz: .*404.*tampered/file.gz: its SHA-256 is wrong.*cut short"));
  EXPECT_THAT(shell(fmt::format("MNIST_MIRROR={}good backtape-mnist train", root)).err, HasSubstr("SHA-256 is wrong"));
  EXPECT_FALSE(std::filesystem::exists(folder / "cache"));
}

TEST_F(Download, AFullCacheNeedsNoMirror) {
  EXPECT_EQ(shell("mkdir -p cache/backtape; gzip bars/*; mv bars cache/backtape/mnist; backtape-mnist check "
                  "--offline")
                .status,
            0);
}

TEST(Sha256, MatchesTheStandardsExample) {
  EXPECT_EQ(mnist::sha256("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

}  // namespace
}  // namespace backtape
