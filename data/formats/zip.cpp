#include <backtape/autograd/ops/factories.h>
#include <backtape/data/formats/gzip.h>
#include <backtape/data/formats/zip.h>

#include <zip.h>

#include <filesystem>
#include <fstream>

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
  fail("cannot open it as NPZ or zip: {}{}", reason, code == ZIP_ER_NOZIP ? ", or cut short" : "");
}

Tensor read_member(zip_t* archive, const zip_stat_t& member) {
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(zip_fopen_index(archive, member.index, 0), zip_fclose);
  if (!file) fail("{}", zip_strerror(archive));
  Tensor bytes = empty({member.size}, kUInt8);
  char beyond = 0;  // reading on to the end makes the library verify the checksum
  const bool whole = zip_fread(file.get(), bytes.mutable_data_ptr(), member.size) == bytes.numel() &&
                     zip_fread(file.get(), &beyond, 1) == 0;
  require(whole, "it is damaged, or not of the size that the archive claims");
  return bytes;
}

std::vector<zip_stat_t> members_of(zip_t* archive) {
  std::vector<zip_stat_t> members(zip_get_num_entries(archive, 0));
  for (size_t i = 0; i < members.size(); ++i) {
    if (zip_stat_index(archive, i, 0, &members[i]) != 0) fail("{}", zip_strerror(archive));
  }
  std::erase_if(members, [](const zip_stat_t& member) {
    const std::string_view name = member.name;
    return name.ends_with('/') || name.starts_with("__MACOSX/") || name.ends_with(".DS_Store");
  });
  return members;
}

}  // namespace

bool is_zip(const Path& path) {
  std::string start(4, 0);
  std::error_code unknown;
  if (std::filesystem::is_regular_file(path.c_str(), unknown)) std::ifstream(path).read(start.data(), 4);
  return start == "PK\3\4";
}

std::vector<std::string> zipped_names(const Path& path) {
  const Archive archive = open_archive(path, ZIP_RDONLY);
  std::vector<std::string> names;
  for (const zip_stat_t& member : members_of(archive.get())) names.emplace_back(member.name);
  return names;
}

NamedTensors read_zip(const Path& path) {
  const Archive archive = open_archive(path, ZIP_RDONLY);
  const std::vector<zip_stat_t> members = members_of(archive.get());
  std::error_code unknown;
  const auto packed = static_cast<int64_t>(std::filesystem::file_size(path.c_str(), unknown));
  for (std::uint64_t total = 0; const zip_stat_t& member : members) {
    require_no_bomb(packed, member.size);
    require_no_bomb(packed, total += member.size);
  }
  NamedTensors files;
  for (const zip_stat_t& member : members) {
    require(!files.contains(member.name), "it holds two files named {}", member.name);
    files[member.name] = naming(member.name, [&] { return read_member(archive.get(), member); });
  }
  return files;
}

void write_zip(const Path& path, const std::map<std::string, std::string>& files, bool compressed) {
  // It writes under a temporary name, which must not replace a link.
  std::error_code unresolved;
  const std::filesystem::path target = std::filesystem::canonical(path.c_str(), unresolved);
  Archive archive = open_archive(unresolved ? path : Path(target), ZIP_CREATE | ZIP_TRUNCATE);
  for (const auto& [name, bytes] : files) {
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

}  // namespace backtape::data
