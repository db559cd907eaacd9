#pragma once

#include <nlohmann/json.hpp>

#include "tests/support/support.h"

namespace backtape {

struct Outcome {
  int status;
  std::string out;
  std::string err;

  nlohmann::json json() const {
    EXPECT_EQ(status, 0) << err;
    return nlohmann::json::parse(out);
  }
};

/// Runs a shell command in a folder, with the built programs on the path. It can find no data of the
/// user's, and its only mirror is a folder that does not exist.
inline Outcome run_in(const TempFolder& folder, const std::string& command) {
  const int status =
      std::system(fmt::format("cd '{0}' && export PATH='{1}':\"$PATH\" XDG_CACHE_HOME='{0}/cache' MNIST_DIR= "
                              "MNIST_MIRROR='file://{0}/none' && "
                              "{{ {2}\n}} >stdout 2>stderr",
                              folder.path.string(), BACKTAPE_BIN_DIR, command)
                      .c_str());
  return {WEXITSTATUS(status), contents_of(folder / "stdout"), contents_of(folder / "stderr")};
}

/// A folder with a small dataset in "bars".
struct AppTest : testing::Test {
  AppTest() { write_bars(folder); }
  Outcome shell(const std::string& command) const { return run_in(folder, command); }
  Outcome mnist(const std::string& arguments) const { return shell("backtape-mnist " + arguments); }

  TempFolder folder;
};

}  // namespace backtape
