#pragma once

// Zip archives.

#include <backtape/data/safetensors.h>

namespace backtape::data {

bool is_zip(const Path& path);

/// The names of its files, without folders and the litter of file managers.
std::vector<std::string> zipped_names(const Path& path);

/// The bytes of each of those files.
NamedTensors read_zip(const Path& path);

void write_zip(const Path& path, const std::map<std::string, std::string>& files, bool compressed);

}  // namespace backtape::data
