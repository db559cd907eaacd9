#pragma once

#include <concepts>
#include <string>

namespace backtape::data {

/// A file's name, from a string or a std::filesystem::path. It spares users' builds <filesystem>.
struct Path : std::string {
  Path() = default;
  Path(const char* name) : std::string(name) {}
  Path(std::string name) : std::string(std::move(name)) {}
  template <class FilesystemPath>
    requires requires(const FilesystemPath& path) { path.generic_string(); }
  Path(const FilesystemPath& path) : std::string(path.string()) {}
};

}  // namespace backtape::data
