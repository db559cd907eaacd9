#pragma once

// Whole files in and out.

#include <backtape/autograd/tensor.h>
#include <backtape/data/path.h>

#include <string_view>

namespace backtape::data {

/// A file's bytes, as a uint8 vector. Gzip is unpacked, whatever the file's name says.
Tensor read_bytes(const Path& path);

/// Unpacks gzip data.
Tensor gunzip(std::string_view packed);

/// Writes the parts under a temporary name, flushes them to disk and renames the file, so that `path`
/// holds the old contents or the new, whatever happens. Links are followed, the file keeps its mode, and a pipe
/// or a device is written to as it is.
void write_file(const Path& path, const std::vector<std::string_view>& parts);

/// The bytes of a contiguous tensor.
inline std::string_view bytes_of(const Tensor& x) {
  return {detail::data<char>(x), static_cast<std::size_t>(x.nbytes())};
}

inline constexpr int64_t kLargestRatio = 100;

/// The most that `packed` bytes of gzip or zip may unpack to. Anything more is taken for a bomb.
int64_t unpacked_limit(int64_t packed);
void require_no_bomb(int64_t packed, std::uint64_t unpacked);

/// Runs `work`, and puts `name` before the message of any Error.
template <class Work>
auto naming(const std::string& name, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(name + ": " + error.what());
  }
}

}  // namespace backtape::data
