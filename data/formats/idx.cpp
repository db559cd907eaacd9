#include <backtape/data/encoding.h>
#include <backtape/data/files.h>
#include <backtape/data/formats/idx.h>

namespace backtape::data {
namespace {

Encoding encoding_for(std::uint8_t code) {
  switch (code) {
    case 0x08: return {Encoding::Unsigned, 1, true};
    case 0x09: return {Encoding::Signed, 1, true};
    case 0x0B: return {Encoding::Signed, 2, true};
    case 0x0C: return {Encoding::Signed, 4, true};
    case 0x0D: return {Encoding::Float, 4, true};
    case 0x0E: return {Encoding::Float, 8, true};
    default: fail("it is not an IDX file: the element type at offset 2 is 0x{:02X}", code);
  }
}

}  // namespace

Tensor parse_idx(const Tensor& bytes) {
  const auto file = bytes.span<std::uint8_t>();
  require(file.size() >= 4, "it is cut short: {} bytes cannot hold an IDX header", file.size());
  require(file[0] == 0 && file[1] == 0, "it is not an IDX file, which has two zero bytes at offset 0");
  const Encoding encoding = encoding_for(file[2]);
  require(file[3] <= kMaxRank, "the rank at offset 3 is {}, and the limit is {}", file[3], kMaxRank);
  const int64_t header = 4 + 4 * int64_t{file[3]};
  require(bytes.numel() >= header, "it is cut short inside its header, at offset {}", file.size());
  Shape shape;
  for (int64_t at = 4; at < header; at += 4) {
    shape.push_back(int64_t{file[at]} << 24 | file[at + 1] << 16 | file[at + 2] << 8 | file[at + 3]);
  }
  return decode(bytes, header, encoding, shape);
}

Tensor read_idx(const Path& path) {
  const Tensor bytes = read_bytes(path);
  return naming(path, [&] { return parse_idx(bytes); });
}

}  // namespace backtape::data
