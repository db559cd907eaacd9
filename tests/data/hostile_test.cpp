// Files that claim more than they hold, or hold more than they seem to.

#include <backtape/data/files.h>
#include <backtape/data/formats/csv.h>

#include <zlib.h>

#include "tests/support/support.h"

namespace backtape::data {
namespace {

std::string npy_bytes(const std::string& header, const std::string& body, char version = 1) {
  return std::string("\x93NUMPY") + std::string{version, 0, static_cast<char>(header.size()), 0} +
         std::string(version == 1 ? 0 : 2, 0) + header + body;
}

TEST(Npy, ReadsAnyVersionKeyOrderByteOrderAndMemoryOrder) {
  const TempFolder folder;
  const std::string body = {0, 1, 0, 2, 0, 3, 0, 4, 0, 5, -1, -1};
  for (const char version : {1, 2, 3}) {
    const std::string file = npy_bytes(R"({"shape":(2L,3L),'fortran_order':True,'descr':'>i2'})", body, version);
    EXPECT_TRUE(identical(read_npy(folder.write("a", file)), tensor({{1, 3, 5}, {2, 4, -1}})));
  }
}

TEST(Npy, StringsAreNumbersOrLabels) {
  const TempFolder folder;
  const auto reading = [&](const char* type, const std::string& body) {
    return read_npy(
        folder.write("a", npy_bytes(fmt::format("{{'descr':'{}','fortran_order':False,'shape':(2,)}}", type), body)));
  };
  EXPECT_MATCH(reading("|S2", {'7', 0, '-', '3'}), tensor({7, -3}));
  const Labels labels = as_labels(reading("<U1", {'\xE9', 0, 0, 0, 'a', 0, 0, 0}));
  EXPECT_THAT(labels.classes, testing::ElementsAre("a", "é"));
  EXPECT_MATCH(labels.indices, tensor({1, 0}));
}

TEST(Npy, KeepsEveryTypeAndShape) {
  const TempFolder folder;
  const NamedTensors arrays = {{"bool", tensor({true, false})},
                               {"empty", zeros({0, 2})},
                               {"scalar", tensor(3)},
                               {"turned", randn({2, 3}, kFloat64).mT()}};
  for (const auto& [name, array] : arrays) {
    write_npy(folder / name, array);
    EXPECT_TRUE(identical(read_npy(folder / name), array));
    EXPECT_EQ((contents_of(folder / name).size() - array.nbytes()) % 64, 0);
  }
  for (const bool compressed : {false, true}) {
    write_npz(folder / "all", arrays, compressed);
    EXPECT_TRUE(identical(read_npz(folder / "all"), arrays));
  }
}

TEST(Npy, RefusesPicklesAndFalseClaims) {
  const TempFolder folder;
  const auto reading = [&](const char* type, const char* shape) {
    const std::string header = fmt::format("{{'descr': {}, 'fortran_order': False, 'shape': {}}}", type, shape);
    return error_of([&] { read_npy(folder.write("a", npy_bytes(header, "12345678"))); });
  };
  EXPECT_THAT(reading("'|O'", "(1,)"), HasSubstr("allow_pickle=True"));
  EXPECT_THAT(reading("'<c8'", "(1,)"), HasSubstr("neither real numbers"));
  EXPECT_THAT(reading("[('a', '<f8')]", "(1,)"), HasSubstr("records"));
  EXPECT_THAT(reading("'<f8'", "(99999999999,)"), HasSubstr("cut short"));
  EXPECT_THAT(reading("'<f8'", "(-1,)"), HasSubstr("negative"));
  EXPECT_THAT(reading("'<f8'", "(1,1,1,1,1,1,1,1,1)"), HasSubstr("at most 8 axes"));
}

TEST(Bombs, AreRefused) {
  const TempFolder folder;
  const std::string member = gzipped(std::string(size_t{16} << 20, '\n'));
  std::string bomb = gzipped("1,2\n");
  for (int i = 0; i < 64; ++i) bomb += member;
  EXPECT_ERROR(read_idx(folder.write("bomb", bomb)), "which is the limit");
#ifndef BACKTAPE_SANITIZED
  EXPECT_ERROR(read_table(folder / "bomb", "last"), "which is the limit");
#endif

  write_npz(folder / "zip", {{"x", zeros({1000})}}, true);
  std::string zip = contents_of(folder / "zip");
  zip[zip.rfind("PK\1\2") + 27] = 0x7F;  // the top byte of the unpacked size
  EXPECT_ERROR(read_npz(folder.write("zip", zip)), "which is the limit");
  zip[zip.rfind("PK\1\2") + 27] = 1;
  EXPECT_ERROR(read_npz(folder.write("zip", zip)), "not of the size");
}

TEST(Pictures, RefuseDamageAndHugeSizes) {
  std::string png = png_bytes(randint(0, 256, {40, 30, 3}).to(kUInt8));
  EXPECT_EQ(parse_picture(png).shape(), Shape(40, 30, 4));
  EXPECT_ERROR(parse_picture(png.substr(0, 500)), "damaged PNG");
  EXPECT_ERROR(parse_picture("\xFF\xD8\xFF\xE0 and no more"), "JPEG");
  png[17] = png[21] = 1;  // some 65,000 pixels each way
  const uLong sum = crc32(0, reinterpret_cast<const Bytef*>(&png[12]), 17);
  for (int i = 0; i < 4; ++i) png[29 + i] = static_cast<char>(sum >> (24 - 8 * i));
  EXPECT_ERROR(parse_picture(png), "the limit is 250 million");
}

TEST(Csv, WrittenTextStaysText) {
  EXPECT_EQ(csv_cell("=HYPERLINK(\"x\")"), "\"'=HYPERLINK(\"\"x\"\")\"");
  EXPECT_EQ(csv_cell("@sum"), "'@sum");
  EXPECT_EQ(csv_cell("a,b"), "\"a,b\"");
  EXPECT_EQ(csv_cell("-1"), "-1");
}

}  // namespace
}  // namespace backtape::data
