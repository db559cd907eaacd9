#include <backtape/autograd/ops/factories.h>
#include <backtape/data/encoding.h>
#include <backtape/data/files.h>
#include <backtape/data/safetensors.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>

namespace backtape::data {
namespace {

using nlohmann::json;

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;
constexpr int64_t kMaxHeaderItems = 4'000'000;
constexpr const char* kMetadata = "__metadata__";

struct Type {
  std::string_view name;
  Encoding encoding;
};
constexpr Type kTypes[] = {
    {"BOOL", {Encoding::Bool, 1}},      {"U8", {Encoding::Unsigned, 1}},  {"I8", {Encoding::Signed, 1}},
    {"U16", {Encoding::Unsigned, 2}},   {"I16", {Encoding::Signed, 2}},   {"U32", {Encoding::Unsigned, 4}},
    {"I32", {Encoding::Signed, 4}},     {"U64", {Encoding::Unsigned, 8}}, {"I64", {Encoding::Signed, 8}},
    {"F16", {Encoding::Float, 2}},      {"F32", {Encoding::Float, 4}},    {"F64", {Encoding::Float, 8}},
    {"BF16", {Encoding::BrainFloat, 2}}};

/// Walks a header without building it, so that a hostile one cannot fill the memory.
struct HeaderGuard : json::json_sax_t {
  bool null() override { return item(); }
  bool boolean(bool /*value*/) override { return item(); }
  bool number_integer(number_integer_t /*value*/) override { return item(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return item(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return item(); }
  bool string(string_t& /*value*/) override { return item(); }
  bool binary(binary_t& /*value*/) override { return item(); }
  bool key(string_t& /*name*/) override { return item(); }
  bool start_object(size_t /*size*/) override { return ++depth <= 3 && item(); }
  bool start_array(size_t /*size*/) override { return ++depth <= 3 && item(); }
  bool end_object() override { return --depth >= 0; }
  bool end_array() override { return --depth >= 0; }
  bool parse_error(size_t at, const std::string& /*token*/, const json::exception& /*error*/) override {
    fail("its header is not JSON, at offset {}", 7 + at);
  }
  bool item() { return ++items <= kMaxHeaderItems; }

  int depth = 0;
  int64_t items = 0;
};

Shape whole_numbers(const json& list) {
  require(list.is_array(), "{} is not a list", list.dump());
  Shape numbers;
  for (const json& number : list) {
    require(number.is_number_unsigned() && number.get<int64_t>() >= 0, "{} is not a size", number.dump());
    numbers.push_back(number.get<int64_t>());
  }
  return numbers;
}

struct Stored {
  int64_t begin;
  int64_t end;
  std::string name;
  const json* description;
};

Tensor read_tensor(std::string_view body, const Stored& stored) {
  const auto name = stored.description->at("dtype").get<std::string>();
  const Type* type = std::ranges::find(kTypes, name, &Type::name);
  require(type != std::end(kTypes), "the type {} is not supported", name);
  const Tensor own = empty({stored.end - stored.begin}, kUInt8);
  std::memcpy(own.mutable_data_ptr(), body.data() + stored.begin, own.numel());
  return decode(own, 0, type->encoding, whole_numbers(stored.description->at("shape")));
}

TensorFile read_tensors(const json& header, std::string_view body) {
  TensorFile file;
  std::vector<Stored> list;
  for (const auto& [name, description] : header.items()) {
    if (name == kMetadata) {
      if (!description.is_null()) description.get_to(file.metadata);
      continue;
    }
    const Shape range = naming(name, [&entry = description] { return whole_numbers(entry.at("data_offsets")); });
    require(range.size() == 2 && range[0] <= range[1], "{}: {} is not a range of bytes", name, range);
    list.push_back({range[0], range[1], name, &description});
  }
  std::ranges::sort(list, {}, [](const Stored& stored) { return std::pair(stored.begin, stored.end); });
  int64_t covered = 0;
  for (const Stored& stored : list) {
    require(stored.begin == covered, "{} starts at byte {} of the data, not {}", stored.name, stored.begin, covered);
    require(stored.end <= std::ssize(body), "it is cut short: {} ends at byte {} of the data, which has {}",
            stored.name, stored.end, body.size());
    file.tensors[stored.name] = naming(stored.name, [&] { return read_tensor(body, stored); });
    covered = stored.end;
  }
  require(covered == std::ssize(body), "{} bytes follow its last tensor", std::ssize(body) - covered);
  return file;
}

void require_header_within_limits(std::string_view header) {
  HeaderGuard guard;
  require(json::sax_parse(header, &guard), "its header is nested too deeply, or has over {} items", kMaxHeaderItems);
}

}  // namespace

TensorFile parse_safetensors(const Tensor& bytes) {
  const std::string_view file = bytes_of(bytes);
  require(file.size() > 8 && file[8] == '{', "it is not a safetensors file{}",
          file.starts_with("PK") ? "; save PyTorch weights with safetensors.torch.save_file, not torch.save"
          : is_gzip(file)        ? "; unpack it first"
                                 : "");
  std::uint64_t length = 0;
  std::memcpy(&length, file.data(), sizeof length);
  require(length <= kMaxHeaderBytes, "its header claims {} bytes, and the limit is {}", length, kMaxHeaderBytes);
  require(length <= file.size() - 8, "it is cut short inside its header of {} bytes", length);
  require_header_within_limits(file.substr(8, length));
  try {
    return read_tensors(json::parse(file.substr(8, length)), file.substr(8 + length));
  } catch (const json::exception& error) {
    fail("its header is not as the format requires: {}", error.what());
  }
}

TensorFile read_safetensors(const Path& path) {
  const Tensor bytes = read_file(path);
  return naming(path, [&] { return parse_safetensors(bytes); });
}

TensorFile read_safetensors_shards(const Path& index) {
  const Tensor bytes = read_file(index);
  return naming(index, [&] {
    Metadata homes;
    try {
      require_header_within_limits(bytes_of(bytes));
      json::parse(bytes_of(bytes)).at("weight_map").get_to(homes);
    } catch (const json::exception&) {
      fail("it is not an index of shards: it has no weight_map of names");
    }
    TensorFile whole;
    std::map<std::string, TensorFile> shards;
    for (const auto& [name, shard] : homes) {
      require(shard.find('/') == std::string::npos, "the shard {} is not in the index's folder", shard);
      if (!shards.contains(shard)) shards[shard] = read_safetensors(index.substr(0, index.rfind('/') + 1) + shard);
      require(shards[shard].tensors.contains(name), "it lists {} in {}, which does not hold it", name, shard);
      whole.tensors[name] = shards[shard].tensors[name];
      whole.metadata.merge(shards[shard].metadata);
    }
    return whole;
  });
}

void write_safetensors(const Path& path, const TensorFile& file) {
  // Wider elements come first, which aligns every tensor for readers that map the file.
  std::vector<std::pair<std::string, Tensor>> tensors(file.tensors.begin(), file.tensors.end());
  std::ranges::stable_sort(tensors, {}, [](const auto& named) { return -element_size(named.second.dtype()); });
  json header = json::object();
  if (!file.metadata.empty()) header[kMetadata] = file.metadata;
  std::vector<std::string_view> parts(2);
  int64_t offset = 0;
  for (auto& [name, tensor] : tensors) {
    require(name != kMetadata, "{}: a tensor cannot be named {}", path.c_str(), name);
    tensor = tensor.detach().contiguous();
    header[name] = {{"dtype", std::ranges::find(kTypes, encoding_of(tensor.dtype()), &Type::encoding)->name},
                    {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
    parts.push_back(bytes_of(tensor));
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const json::exception& error) {
    fail("{}: names and metadata must be UTF-8: {}", path.c_str(), error.what());
  }
  text.resize((text.size() + 7) / 8 * 8, ' ');  // so the file never starts as gzip does
  const std::uint64_t length = text.size();
  naming(fmt::format("{}: it could not be read again", path.c_str()), [&] {
    require(length <= kMaxHeaderBytes, "its header would have {} bytes, and the limit is {}", length, kMaxHeaderBytes);
    require_header_within_limits(text);
  });
  parts[0] = {reinterpret_cast<const char*>(&length), sizeof length};
  parts[1] = text;
  write_file(path, parts);
}

}  // namespace backtape::data
