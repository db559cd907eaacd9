#pragma once

#include <filesystem>

#include "apps/mnist/commands.h"

namespace backtape::mnist {

/// Where a run keeps its results.
class RunFolder {
 public:
  /// Chooses the folder, and refuses one whose model or checkpoint the run would overwrite unasked.
  explicit RunFolder(const Arguments& arguments);

  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  /// Makes the folder, once the run is sure to start, and locks it against other runs. The settings are kept there
  /// until the run ends, in case it is killed before its first checkpoint.
  void create(const data::Metadata& settings);
  /// Those of the run to go on with, or nothing.
  const data::Metadata& saved_settings() const { return saved_settings_; }
  bool resumes() const { return resumes_; }
  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path model() const { return path_ / "model.safetensors"; }
  std::filesystem::path checkpoint() const { return path_ / "checkpoint.safetensors"; }

 private:
  std::filesystem::path first_settings() const { return path_ / "settings.safetensors"; }
  void require_nothing_to_lose() const;

  std::filesystem::path path_;
  bool overwrites_;
  data::Metadata saved_settings_;
  int lock_ = -1;
  bool is_locked_ = false;
  bool resumes_ = false;
};

}  // namespace backtape::mnist
