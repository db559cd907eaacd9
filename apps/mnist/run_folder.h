#pragma once

#include <filesystem>

#include "apps/mnist/commands.h"

namespace backtape::mnist {

/// Where a run keeps its results.
class RunFolder {
 public:
  /// Chooses the folder, and refuses one whose model or checkpoint the run would overwrite unasked.
  explicit RunFolder(const Arguments& arguments);

  /// Makes the folder, once the run is sure to start.
  void create();
  bool resumes() const { return resumes_; }
  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path model() const { return path_ / "model.safetensors"; }
  std::filesystem::path checkpoint() const { return path_ / "checkpoint.safetensors"; }

 private:
  std::filesystem::path path_;
  bool resumes_ = false;
};

}  // namespace backtape::mnist
