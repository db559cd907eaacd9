#include <backtape/autograd/ops/factories.h>
#include <backtape/data/files.h>

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <random>

namespace backtape::data {
namespace {

namespace fs = std::filesystem;
using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

std::string last_error() { return std::generic_category().message(errno); }

void write_parts(const File& file, const std::vector<std::string_view>& parts) {
  bool written = file != nullptr;
  for (const std::string_view part : parts) {
    written = written && (part.empty() || std::fwrite(part.data(), part.size(), 1, file.get()) == 1);
  }
  if (!written || std::fflush(file.get()) != 0) fail("{}", last_error());
}

void replace_file(fs::path path, const std::vector<std::string_view>& parts) {
  std::error_code unknown;
  for (int links = 0; fs::is_symlink(path, unknown); ++links) {
    require(links < 40, "its links form a loop");
    path = path.parent_path() / fs::read_symlink(path, unknown);
  }
  const fs::path temporary = fmt::format("{}.{:08x}.partial", path.c_str(), std::random_device()());
  try {
    const File file(std::fopen(temporary.c_str(), "wbx"), std::fclose);
    if (file && fs::exists(path, unknown)) fs::permissions(temporary, fs::status(path, unknown).permissions(), unknown);
    write_parts(file, parts);
    if (fsync(fileno(file.get())) != 0 || std::rename(temporary.c_str(), path.c_str()) != 0) fail("{}", last_error());
  } catch (const Error&) {
    std::remove(temporary.c_str());
    throw;
  }
  // The new name lasts through a power cut only once its folder is on disk too.
  if (const int folder = open(fs::absolute(temporary).parent_path().c_str(), O_RDONLY | O_CLOEXEC); folder >= 0) {
    fsync(folder);
    close(folder);
  }
}

}  // namespace

Tensor read_file(const Path& path) {
  return naming(path, [&] {
    std::error_code error;
    require(!fs::is_other(path.c_str(), error), "it is a pipe or a device, not a regular file");
    const auto size = fs::file_size(path.c_str(), error);
    require(!error, "cannot read it: {}", error.message());
    const File file(std::fopen(path.c_str(), "rb"), std::fclose);
    if (!file) fail("cannot read it: {}", last_error());
    Tensor bytes = empty({size}, kUInt8);
    require(std::fread(bytes.mutable_data_ptr(), 1, size, file.get()) == size, "cannot read all its {} bytes", size);
    return bytes;
  });
}

void write_file(const Path& path, const std::vector<std::string_view>& parts) {
  naming(path + ": cannot write it", [&] {
    std::error_code unknown;
    if (fs::is_other(path.c_str(), unknown) || fs::equivalent(path.c_str(), "/dev/stdout", unknown)) {
      write_parts(File(std::fopen(path.c_str(), "ab"), std::fclose), parts);
    } else {
      replace_file(path.c_str(), parts);
    }
  });
}

}  // namespace backtape::data
