#pragma once

// The subcommands of backtape-mnist. Each returns the exit status.

#include "apps/mnist/classifier.h"
#include "apps/mnist/source.h"

namespace backtape::mnist {

class RecipeFlags;

struct Arguments {
  Source source;
  std::string model;
  std::string out;
  std::vector<int64_t> hidden;
  std::vector<std::string> inputs;
  std::string onnx;
  std::string csv;
  std::string seen;
  bool resume = false;
  bool overwrite = false;
  int64_t log_every = 0;
};

int train(const Arguments& arguments, const RecipeFlags& flags, app::Console& console);
int eval(const Arguments& arguments, app::Console& console);
int predict(const Arguments& arguments, app::Console& console);
int check(const Arguments& arguments, app::Console& console);
int export_onnx(const Arguments& arguments, app::Console& console);

/// The whole program.
int run(int argc, const char* const* argv);

}  // namespace backtape::mnist
