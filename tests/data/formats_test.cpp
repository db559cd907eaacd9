#include <backtape/data/files.h>

#include "tests/support/support.h"

namespace backtape::data {
namespace {

TEST(Idx, ReadsEveryElementTypePlainOrGzipped) {
  const TempFolder folder;
  const Tensor values = tensor({{0, 1, 100}, {-3, -128, 7}});
  for (const auto& [code, type] :
       {std::pair(0x09, kInt64), {0x0B, kInt64}, {0x0C, kInt64}, {0x0D, kFloat32}, {0x0E, kFloat64}}) {
    EXPECT_TRUE(identical(read_idx(folder.write("a.gz", idx_bytes(values, code))), values.to(type)));
  }
  const std::string bytes = idx_bytes(abs(values));
  EXPECT_TRUE(identical(read_idx(folder.write("a", gzipped(bytes))), abs(values).to(kUInt8)));
  EXPECT_MATCH(read_idx(folder.write("a", gzipped(bytes.substr(0, 15)) + gzipped(bytes.substr(15)))), abs(values));
}

TEST(Idx, ErrorsNameTheFileAndTheCause) {
  const TempFolder folder;
  const std::string good = idx_bytes(zeros({40, 30}));
  const auto reading = [&](const std::string& bytes) {
    return error_of([&] { read_idx(folder.write("digits", bytes)); });
  };
  EXPECT_THAT(reading(good.substr(0, 100)), HasSubstr("digits: it is cut short"));
  EXPECT_THAT(reading(good.substr(0, 7)), HasSubstr("inside its header"));
  EXPECT_THAT(reading(good + "x"), HasSubstr("too long"));
  EXPECT_THAT(reading(""), HasSubstr("cut short"));
  EXPECT_THAT(reading("<html>Not Found"), HasSubstr("not an IDX file"));
  EXPECT_THAT(reading(gzipped(good).substr(0, 20)), HasSubstr("gzip data is cut short"));
  EXPECT_THAT(reading(good.substr(0, 4) + std::string(8, '\x0f')), HasSubstr("cut short"));
  EXPECT_ERROR(read_idx(folder / "absent"), "absent: cannot read it: No such file");
}

std::string safetensors_bytes(const std::string& header, const std::string& body) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + body;
}

TEST(Safetensors, KeepsEveryTypeAndLayout) {
  const TempFolder folder;
  const NamedTensors tensors = {{"bool", tensor({true, false, true})},
                                {"bytes", full({1}, 200, kUInt8)},
                                {"empty", zeros({0, 3})},
                                {"scalar", tensor(-5)},
                                {"transposed", randn({2, 3}).mT()},
                                {"wide", randn({2}, kFloat64)}};
  write_safetensors(folder / "a", {tensors, {{"key", "\"value\"\n"}}});
  const TensorFile file = read_safetensors(folder / "a");
  EXPECT_TRUE(identical(file.tensors, tensors));
  EXPECT_EQ(file.metadata.at("key"), "\"value\"\n");
}

TEST(Safetensors, WidensHalfPrecision) {
  using namespace std::string_literals;
  const TempFolder folder;
  const std::string header =
      R"({"h":{"dtype":"F16","shape":[4],"data_offsets":[0,8]},"b":{"dtype":"BF16","shape":[],"data_offsets":[8,10]}})";
  const auto file =
      read_safetensors(folder.write("a", safetensors_bytes(header, "\x00\xC1\x01\x00\x00\x7C\xFF\x7B\xC0\x3F"s)));
  EXPECT_TRUE(identical(file.tensors.at("h"), tensor({-2.5, 0x1p-24, INFINITY, 65504.0})));
  EXPECT_EQ(file.tensors.at("b").item(), 1.5);
}

TEST(Safetensors, RefusesDamagedFiles) {
  const TempFolder folder;
  const auto reading = [&](const std::string& header, size_t body) {
    return error_of([&] { read_safetensors(folder.write("a", safetensors_bytes(header, std::string(body, 0)))); });
  };
  const auto one = [](const char* type, const char* shape, const char* range) {
    return fmt::format(R"({{"w":{{"dtype":"{}","shape":{},"data_offsets":{}}}}})", type, shape, range);
  };
  EXPECT_THAT(reading(one("F32", "[2]", "[0,8]"), 7), HasSubstr("cut short"));
  EXPECT_THAT(reading(one("F32", "[2]", "[0,8]"), 9), HasSubstr("1 bytes follow"));
  EXPECT_THAT(reading(one("F32", "[2]", "[4,12]"), 12), HasSubstr("starts at byte 4"));
  EXPECT_THAT(reading(one("F32", "[3]", "[0,8]"), 8), HasSubstr("w: it is cut short"));
  EXPECT_THAT(reading(one("F32", "[-2]", "[0,8]"), 8), HasSubstr("not a size"));
  EXPECT_THAT(reading(one("C64", "[1]", "[0,8]"), 8), HasSubstr("C64"));
  EXPECT_THAT(reading(R"({"w":)", 0), HasSubstr("not JSON"));
  EXPECT_THAT(reading(R"({"w":)" + std::string(100000, '['), 0), HasSubstr("nested too deeply"));
  EXPECT_THAT(reading(R"({"__metadata__":{"a":1}})", 0), HasSubstr("not as the format requires"));
  EXPECT_ERROR(read_safetensors(folder.write("a", "\xff\xff\xff\xff\xff\xff\xff\x7f{}")), "the limit is 100000000");
  EXPECT_ERROR(read_safetensors(folder.write("a", "PK\3\4 a zip of pickles")), "torch.save");
}

TEST(Files, AFailedWriteLeavesNothingBehind) {
  const TempFolder folder;
  folder.write("taken/inside", "");
  EXPECT_ERROR(write_file(folder / "taken", {"new"}), "taken: cannot write it");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path), {}), 1);
}

TEST(Formats, WhatIsWrittenCanBeRead) {
  const TempFolder folder;
  const Tensor blank = zeros({(256 << 20) + 1}, kUInt8);
  write_npz(folder / "blank.npz", {{"x", blank}}, true);
  EXPECT_TRUE(equal(read_npz(folder / "blank.npz").at("x"), blank));

  write_safetensors(folder / "file", {{{"x", ones({1})}}});
  const std::string note(100'000'000, 'x');  // NOLINT(bugprone-string-constructor): past the format's limit
  EXPECT_ERROR(write_safetensors(folder / "file", {{}, {{"note", note}}}), "could not be read again");
  EXPECT_TRUE(read_safetensors(folder / "file").tensors.contains("x"));
  EXPECT_ERROR(write_png(folder / "wide.png", zeros({1}, kUInt8).expand({20'000, 20'000})), "the limit is 250 million");
}

}  // namespace
}  // namespace backtape::data
