#include <backtape/autograd/ops/raw.h>
#include <backtape/data/files.h>
#include <backtape/data/npy.h>
#include <backtape/data/numpy.h>

#include <zip.h>

#include <filesystem>

namespace backtape::data {
namespace {

using Archive = std::unique_ptr<zip_t, void (*)(zip_t*)>;

Archive open_archive(const Path& path, int flags) {
  int code = 0;
  Archive archive(zip_open(path.c_str(), flags, &code), zip_discard);
  if (archive) return archive;
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  const std::string reason = zip_error_strerror(&error);
  zip_error_fini(&error);
  fail("cannot open it as NPZ: {}{}", reason, code == ZIP_ER_NOZIP ? ", or cut short" : "");
}

Tensor read_member(zip_t* archive, const zip_stat_t& member) {
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(zip_fopen_index(archive, member.index, 0), zip_fclose);
  if (!file) fail("{}", zip_strerror(archive));
  Tensor bytes = detail::allocate({member.size}, kUInt8);
  char beyond = 0;  // reading on to the end makes the library verify the checksum
  const bool whole = zip_fread(file.get(), detail::data(bytes), member.size) == bytes.numel() &&
                     zip_fread(file.get(), &beyond, 1) == 0;
  require(whole, "it is damaged, or not of the size that the archive claims");
  return bytes;
}

using Members = std::map<std::string, std::string>;

void write_archive(const Path& path, const Members& members, bool compressed) {
  Archive archive = open_archive(path, ZIP_CREATE | ZIP_TRUNCATE);  // it writes under a temporary name
  for (const auto& [name, bytes] : members) {
    zip_source_t* const source = zip_source_buffer(archive.get(), bytes.data(), bytes.size(), 0);
    const zip_int64_t index = zip_file_add(archive.get(), name.c_str(), source, ZIP_FL_ENC_UTF_8);
    if (index < 0) zip_source_free(source);
    if (index < 0 || zip_set_file_compression(archive.get(), index, compressed ? ZIP_CM_DEFLATE : ZIP_CM_STORE,
                                              compressed ? 6 : 0) != 0) {
      fail("{}", zip_strerror(archive.get()));
    }
  }
  zip_t* const open = archive.release();
  if (zip_close(open) == 0) return;
  archive.reset(open);
  fail("cannot write it: {}", zip_strerror(open));
}

}  // namespace

NamedTensors read_npz(const Path& path) {
  return naming(path, [&] {
    const Archive archive = open_archive(path, ZIP_RDONLY);
    std::vector<zip_stat_t> members(zip_get_num_entries(archive.get(), 0));
    std::error_code unknown;
    const auto packed = static_cast<int64_t>(std::filesystem::file_size(path.c_str(), unknown));
    std::uint64_t total = 0;
    for (size_t i = 0; i < members.size(); ++i) {
      if (zip_stat_index(archive.get(), i, 0, &members[i]) != 0) fail("{}", zip_strerror(archive.get()));
      require_no_bomb(packed, members[i].size);
      require_no_bomb(packed, total += members[i].size);
    }
    NamedTensors arrays;
    for (const zip_stat_t& member : members) {
      std::string name = member.name;
      if (name.ends_with(".npy")) name.resize(name.size() - 4);
      require(!arrays.contains(name), "it holds two arrays named {}", name);
      arrays[name] = naming(name, [&] { return parse_npy(read_member(archive.get(), member)); });
    }
    return arrays;
  });
}

void write_npz(const Path& path, const NamedTensors& arrays, bool compressed) {
  naming(path, [&] {
    require(!arrays.empty(), "there are no arrays to write");
    Members members;
    int64_t unpacked = 0;
    for (const auto& [name, array] : arrays) {
      unpacked += std::ssize(members[name + ".npy"] = npy_header(array).append(bytes_of(detail::row_major(array))));
    }
    write_archive(path, members, compressed);
    // What packs too well would be taken for a bomb when it is read.
    std::error_code unknown;
    if (unpacked > unpacked_limit(static_cast<int64_t>(std::filesystem::file_size(path.c_str(), unknown)))) {
      write_archive(path, members, false);
    }
  });
}

}  // namespace backtape::data
