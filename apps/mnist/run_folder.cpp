#include "apps/mnist/run_folder.h"

#include <backtape/data/formats/folders.h>

#include <fcntl.h>
#include <fmt/chrono.h>
#include <sys/file.h>
#include <unistd.h>

#include <ctime>

namespace backtape::mnist {

namespace fs = std::filesystem;

RunFolder::RunFolder(const Arguments& arguments) : path_(arguments.out), overwrites_(arguments.overwrite) {
  if (arguments.resume && path_.empty()) {
    require(fs::is_directory("runs") && !data::visible_entries("runs").empty(),
            "there is no run under runs/ to resume; name one with --out");
    path_ = std::ranges::max(data::visible_entries("runs"), {},
                             [](const fs::path& run) { return fs::last_write_time(run); });
  }
  if (path_.empty()) return;
  resumes_ = arguments.resume && fs::exists(checkpoint());
  require_nothing_to_lose();
  if (resumes_ || (arguments.resume && fs::exists(first_settings())))
    saved_settings_ = data::read_safetensors(resumes_ ? checkpoint() : first_settings()).metadata;
}

RunFolder::~RunFolder() {
  std::error_code unknown;
  if (is_locked_) fs::remove(first_settings(), unknown);
  if (lock_ >= 0) close(lock_);
}

void RunFolder::require_nothing_to_lose() const {
  if (overwrites_) return;
  require(resumes_ || !fs::exists(model()), "{} holds a model already; choose another --out, or add --overwrite",
          path_.string());
  require(resumes_ || !fs::exists(checkpoint()), "{} holds an unfinished run; add --resume or --overwrite",
          path_.string());
}

void RunFolder::create(const data::Metadata& settings) {
  std::error_code error;
  if (path_.empty()) {
    const std::time_t now = std::time(nullptr);
    const std::string name = fmt::format("runs/{:%Y%m%d-%H%M%S}", *std::localtime(&now));
    path_ = name;
    fs::create_directories("runs", error);
    for (int i = 2; !error && !fs::create_directory(path_, error); ++i) path_ = fmt::format("{}-{}", name, i);
  } else {
    fs::create_directories(path_, error);
  }
  require(!error, "cannot make the folder {}: {}", path_.string(), error.message());
  // A file system without locks cannot refuse anyone.
  lock_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  is_locked_ = flock(lock_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
  require(is_locked_, "{} is in use by another run; choose another --out", path_.string());
  require_nothing_to_lose();  // another run may have ended meanwhile
  data::write_safetensors(first_settings(), {{}, settings});
  // What a killed run was still writing.
  for (const fs::path& entry : data::visible_entries(path_)) {
    if (entry.extension() == ".partial" && entry.stem().stem() == checkpoint().filename()) fs::remove(entry, error);
  }
}

}  // namespace backtape::mnist
