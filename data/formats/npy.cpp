#include <backtape/autograd/ops/factories.h>
#include <backtape/data/encoding.h>
#include <backtape/data/files.h>
#include <backtape/data/formats/csv.h>
#include <backtape/data/formats/npy.h>
#include <backtape/data/formats/numpy.h>

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace backtape::data {
namespace {

constexpr size_t kMaxNpyHeader = size_t{1} << 20;

std::string_view skip(std::string_view text, std::string_view letters) {
  return text.substr(std::min(text.find_first_not_of(letters), text.size()));
}

/// The header is a Python dictionary. This is the text from a key's value on.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t at = header.find(key);
  require(at != std::string_view::npos, "its header has no '{}'", key);
  return skip(skip(header.substr(at + key.size()), "'\""), " :");
}

int64_t take_number(std::string_view& text, const char* key) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require(error == std::errc(), "the '{}' in its header is damaged", key);
  text.remove_prefix(end - text.data());
  return number;
}

Encoding encoding_in(std::string_view header) {
  std::string_view type = value_of(header, "descr");
  require(!type.starts_with('['), "it holds records; save the fields as plain arrays");
  require(type.size() > 3, "the 'descr' in its header is damaged");
  require(type[2] != 'O',
          "it holds pickled Python objects, which are unsafe to read. If you trust it, convert it in "
          "Python: np.save(name, np.array(np.load(name, allow_pickle=True).tolist(), dtype=np.float32))");
  require(std::string_view("buifUS").find(type[2]) != std::string_view::npos, "it holds neither real numbers nor text");
  const auto kind = static_cast<Encoding::Kind>(type[2]);
  const bool big_endian = type[1] == '>';
  type.remove_prefix(3);
  return {kind, take_number(type, "descr"), big_endian};
}

/// Numbers if every string spells one, as OpenML's labels do. Otherwise UTF-8, along one more axis.
Tensor decode_text(const Tensor& bytes, int64_t offset, Encoding encoding, const Shape& shape) {
  const bool is_unicode = encoding.kind == Encoding::Unicode;
  require(encoding.size > 0, "its strings have no length");
  const Tensor letters = decode(bytes, offset, {Encoding::Unsigned, is_unicode ? 4 : 1, encoding.big_endian},
                                shape.inserted(shape.size(), encoding.size))
                             .to(kInt64);
  const int64_t room = encoding.size * (is_unicode ? 4 : 1);
  Tensor text = zeros(shape.inserted(shape.size(), room), kUInt8);
  std::vector<double> numbers;
  for (int64_t i = 0; i < shape.numel(); ++i) {
    auto* const begin = text.mutable_data_ptr<std::uint8_t>() + i * room;
    std::uint8_t* end = begin;
    for (const int64_t letter : letters.span<int64_t>().subspan(i * encoding.size, encoding.size)) {
      if (letter != 0 && is_unicode) end += utf8proc_encode_char(static_cast<std::int32_t>(letter), end);
      if (letter != 0 && !is_unicode) *end++ = letter;
    }
    const std::string_view word(reinterpret_cast<const char*>(begin), end - begin);
    if (const auto number = parse_number(word); number && word.find(',') == std::string_view::npos)
      numbers.push_back(*number);
    if (word == "nan") numbers.push_back(NAN);
  }
  return std::ssize(numbers) == shape.numel() ? tensor(numbers).reshape(shape) : text;
}

Shape shape_in(std::string_view header) {
  std::string_view sizes = value_of(header, "shape");
  require(sizes.starts_with('('), "the 'shape' in its header is damaged");
  Shape shape;
  for (sizes.remove_prefix(1); !(sizes = skip(sizes, " ,L")).starts_with(')');)
    shape.push_back(take_number(sizes, "shape"));
  return shape;
}

}  // namespace

Tensor parse_npy(const Tensor& bytes) {
  const std::string_view file = bytes_of(bytes);
  require(file.starts_with(kNpyMagic), "it is not an NPY file");
  require(file.size() >= 12, "it is cut short inside its header");
  require(file[6] >= 1 && file[6] <= 3, "the NPY version at offset 6 is {}, not 1, 2 or 3", static_cast<int>(file[6]));
  const size_t start = file[6] == 1 ? 10 : 12;
  size_t length = 0;
  for (size_t at = start; at-- > 8;) length = length << 8 | static_cast<std::uint8_t>(file[at]);
  require(length <= kMaxNpyHeader, "its header claims {} bytes, and the limit is {}", length, kMaxNpyHeader);
  require(start + length <= file.size(), "it is cut short inside its header of {} bytes", length);

  const std::string_view header = file.substr(start, length);
  const Encoding encoding = encoding_in(header);
  const Shape shape = shape_in(header);
  const bool is_fortran = value_of(header, "fortran_order").starts_with("True");
  require(is_fortran || value_of(header, "fortran_order").starts_with("False"),
          "the 'fortran_order' in its header is damaged");
  const auto offset = static_cast<int64_t>(start + length);
  const bool is_text = encoding.kind == Encoding::Unicode || encoding.kind == Encoding::Bytes;
  Tensor array = is_text ? decode_text(bytes, offset, encoding, shape) : decode(bytes, offset, encoding, shape);
  if (!is_fortran) return array;
  Shape order;
  Shape stored;
  for (int64_t axis = 0; axis < array.dim(); ++axis) {
    order.push_back(axis < shape.size() ? shape.size() - 1 - axis : axis);  // the letters of a text stay last
    stored.push_back(array.size(order.back()));
  }
  return array.reshape(stored).permute(order).detach();
}

Tensor read_npy(const Path& path) {
  const Tensor bytes = read_bytes(path);
  return naming(path, [&] { return parse_npy(bytes); });
}

std::string npy_header(const Tensor& array) {
  const Encoding encoding = encoding_of(array.dtype());
  std::string sizes;
  for (const int64_t size : array.shape()) sizes += fmt::format("{},", size);
  std::string text =
      fmt::format("{{'descr': '{}{}{}', 'fortran_order': False, 'shape': ({}), }}", encoding.size == 1 ? '|' : '<',
                  static_cast<char>(encoding.kind), encoding.size, sizes);
  text.resize((text.size() + 10) / 64 * 64 + 53, ' ');  // the data starts at a multiple of 64
  text += '\n';
  return std::string(kNpyMagic) +
         std::string{1, 0, static_cast<char>(text.size()), static_cast<char>(text.size() >> 8)} + text;
}

void write_npy(const Path& path, const Tensor& array) {
  write_file(path, {npy_header(array), bytes_of(array.detach().contiguous())});
}

}  // namespace backtape::data
