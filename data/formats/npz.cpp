#include <backtape/data/formats/gzip.h>
#include <backtape/data/formats/npy.h>
#include <backtape/data/formats/numpy.h>
#include <backtape/data/formats/zip.h>

#include <filesystem>

namespace backtape::data {

NamedTensors read_npz(const Path& path) {
  return naming(path, [&] {
    NamedTensors arrays;
    for (auto& file : read_zip(path)) {
      const std::string name = file.first.substr(0, file.first.size() - (file.first.ends_with(".npy") ? 4 : 0));
      require(!arrays.contains(name), "it holds two arrays named {}", name);
      arrays[name] = naming(name, [&] { return parse_npy(std::exchange(file.second, {})); });
    }
    return arrays;
  });
}

void write_npz(const Path& path, const NamedTensors& arrays, bool compressed) {
  naming(path, [&] {
    require(!arrays.empty(), "there are no arrays to write");
    std::map<std::string, std::string> members;
    int64_t unpacked = 0;
    for (const auto& [name, array] : arrays) {
      unpacked += std::ssize(members[name + ".npy"] = npy_header(array).append(bytes_of(array.detach().contiguous())));
    }
    write_zip(path, members, compressed);
    // What packs too well would be taken for a bomb when it is read.
    std::error_code unknown;
    if (unpacked > unpacked_limit(static_cast<int64_t>(std::filesystem::file_size(path.c_str(), unknown)))) {
      write_zip(path, members, false);
    }
  });
}

}  // namespace backtape::data
