#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace backtape::mnist {

struct RemoteFile {
  std::string name;
  std::string sha256;  // of the unpacked contents, since mirrors may pack them differently
};

/// Fetches a file into a folder from the first mirror that has it. It gets its name there only once
/// its sum is known to be right.
void download(const RemoteFile& file, const std::vector<std::string>& mirrors, const std::filesystem::path& folder);

std::string sha256(std::string_view bytes);

}  // namespace backtape::mnist
