#include <backtape/data/files.h>

#include <fcntl.h>
#include <libdeflate.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <random>

namespace backtape::data {
namespace {

namespace fs = std::filesystem;
using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

constexpr int64_t kFreelyUnpacked = int64_t{256} << 20;

std::string last_error() { return std::generic_category().message(errno); }

Tensor read_stored(const Path& path) {
  std::error_code error;
  require(!fs::is_other(path.c_str(), error), "it is a pipe or a device, not a regular file");
  const auto size = fs::file_size(path.c_str(), error);
  require(!error, "cannot read it: {}", error.message());
  const File file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) fail("cannot read it: {}", last_error());
  Tensor bytes = detail::allocate({size}, kUInt8);
  require(std::fread(detail::data(bytes), 1, size, file.get()) == size, "cannot read all its {} bytes", size);
  return bytes;
}

/// Unpacks every member into `out`. Returns how many bytes they hold, or -1 if `out` is too small.
int64_t gunzip_into(std::string_view packed, const Tensor& out) {
  const std::unique_ptr<libdeflate_decompressor, void (*)(libdeflate_decompressor*)> decompressor(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  int64_t total = 0;
  // Zeros may pad the file to a whole block.
  while (packed.find_first_not_of('\0') != std::string_view::npos) {
    size_t read = 0;
    size_t written = 0;
    const auto result = libdeflate_gzip_decompress_ex(decompressor.get(), packed.data(), packed.size(),
                                                      detail::data(out) + total, out.numel() - total, &read, &written);
    if (result == LIBDEFLATE_INSUFFICIENT_SPACE) return -1;
    require(result == LIBDEFLATE_SUCCESS, "its gzip data is cut short or damaged");
    packed.remove_prefix(read);
    total += static_cast<int64_t>(written);
  }
  return total;
}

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

int64_t unpacked_limit(int64_t packed) { return std::max(kFreelyUnpacked, kLargestRatio * packed); }

void require_no_bomb(int64_t packed, std::uint64_t unpacked) {
  require(unpacked <= static_cast<std::uint64_t>(unpacked_limit(packed)),
          "it unpacks to over {} MB and over {} times its size, which is the limit; if you trust it, unpack "
          "it first",
          kFreelyUnpacked >> 20, kLargestRatio);
}

Tensor gunzip(std::string_view packed) {
  require(packed.size() >= 4, "its gzip data is cut short");
  // The last four bytes give the size of a whole file with one member under 4 GB, so they are only a guess.
  std::uint32_t stated = 0;
  for (size_t i = 1; i <= 4; ++i) stated = stated << 8 | static_cast<std::uint8_t>(packed[packed.size() - i]);
  const int64_t limit = unpacked_limit(std::ssize(packed));
  int64_t room = stated <= limit ? stated : std::min(limit, kFreelyUnpacked);
  while (true) {
    const Tensor out = detail::allocate({room}, kUInt8);
    if (const int64_t size = gunzip_into(packed, out); size >= 0) return detail::alias(out, {size}, {1});
    require_no_bomb(std::ssize(packed), std::max<std::uint64_t>(stated, room + 1));
    room = std::min(limit, std::max(4 * room, 8 * std::ssize(packed)));
  }
}

Tensor read_bytes(const Path& path) {
  return naming(path, [&] {
    const Tensor stored = read_stored(path);
    return bytes_of(stored).starts_with("\x1f\x8b\x08") ? gunzip(bytes_of(stored)) : stored;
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
