#include <backtape/autograd/ops.h>
#include <backtape/data/formats/gzip.h>

#include <libdeflate.h>

#include <algorithm>

namespace backtape::data {
namespace {

constexpr int64_t kFreelyUnpacked = int64_t{256} << 20;

/// Unpacks every member into `out`. Returns how many bytes they hold, or -1 if `out` is too small.
int64_t gunzip_into(std::string_view packed, const Tensor& out) {
  const std::unique_ptr<libdeflate_decompressor, void (*)(libdeflate_decompressor*)> decompressor(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  int64_t total = 0;
  // Zeros may pad the file to a whole block.
  while (packed.find_first_not_of('\0') != std::string_view::npos) {
    size_t read = 0;
    size_t written = 0;
    const auto result =
        libdeflate_gzip_decompress_ex(decompressor.get(), packed.data(), packed.size(), out.mutable_data_ptr() + total,
                                      out.numel() - total, &read, &written);
    if (result == LIBDEFLATE_INSUFFICIENT_SPACE) return -1;
    require(result == LIBDEFLATE_SUCCESS, "its gzip data is cut short or damaged");
    packed.remove_prefix(read);
    total += static_cast<int64_t>(written);
  }
  return total;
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
    const Tensor out = empty({room}, kUInt8);
    if (const int64_t size = gunzip_into(packed, out); size >= 0) return slice(out, 0, 0, size).detach();
    require_no_bomb(std::ssize(packed), std::max<std::uint64_t>(stated, room + 1));
    room = std::min(limit, std::max(4 * room, 8 * std::ssize(packed)));
  }
}

Tensor read_bytes(const Path& path) {
  const Tensor stored = read_file(path);
  return naming(path, [&] { return is_gzip(bytes_of(stored)) ? gunzip(bytes_of(stored)) : stored; });
}

}  // namespace backtape::data
