#pragma once

// Whole files in and out.

#include <backtape/autograd/tensor.h>
#include <backtape/data/path.h>

#include <string_view>

namespace backtape::data {

/// A file's bytes, as a uint8 vector.
Tensor read_file(const Path& path);
/// The same, but gzip is unpacked, whatever the file's name says. It is part of backtape::data, with the formats.
Tensor read_bytes(const Path& path);
inline bool is_gzip(std::string_view bytes) { return bytes.starts_with("\x1f\x8b\x08"); }

/// Writes the parts under a temporary name, flushes them to disk and renames the file, so that `path`
/// holds the old contents or the new, whatever happens. Links are followed, the file keeps its mode, and a pipe
/// or a device is written to as it is.
void write_file(const Path& path, const std::vector<std::string_view>& parts);

/// The bytes of a contiguous tensor.
inline std::string_view bytes_of(const Tensor& x) { return {x.data_ptr<char>(), static_cast<std::size_t>(x.nbytes())}; }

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
