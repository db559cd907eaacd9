#include <backtape/autograd/ops.h>
#include <backtape/data/encoding.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace backtape::data {
namespace {

static_assert(std::endian::native == std::endian::little, "files are written in the machine's byte order");

float from_half(std::uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  float size = exponent == 0 ? fraction * 0x1p-24F : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 != 0 ? -size : size;
}

struct Source {
  const Tensor& bytes;
  int64_t offset;
  bool big_endian;
  const Shape& shape;

  /// Reads each element's `Bits` and stores `convert(bits)`.
  template <class Bits, class Convert>
  Tensor read(const Convert& convert, bool changes_bits = true) const {
    using T = decltype(convert(Bits()));
    const std::byte* const from = bytes.data_ptr() + offset;
    const bool in_place = sizeof(T) == sizeof(Bits) && reinterpret_cast<std::uintptr_t>(from) % sizeof(T) == 0;
    Tensor result =
        in_place ? slice(bytes, 0, offset).view(dtype_of<T>).reshape(shape).detach() : empty(shape, dtype_of<T>);
    if (in_place && !changes_bits && !big_endian) return result;
    T* const to = result.mutable_data_ptr<T>();
    for (int64_t i = 0, count = result.numel(); i < count; ++i) {
      Bits bits = 0;
      std::memcpy(&bits, from + i * sizeof bits, sizeof bits);
      if (big_endian) bits = static_cast<Bits>(__builtin_bswap64(bits) >> (64 - 8 * sizeof bits));
      to[i] = convert(bits);
    }
    return result;
  }

  template <class T, class Bits>
  Tensor as_is() const {
    return read<Bits>([](Bits bits) { return std::bit_cast<T>(bits); }, false);
  }

  template <class Bits>
  Tensor integers(bool is_signed) const {
    if (is_signed)
      return read<Bits>([](Bits bits) -> int64_t { return static_cast<std::make_signed_t<Bits>>(bits); }, false);
    return read<Bits>([](Bits bits) {
      require(static_cast<int64_t>(bits) >= 0, "the number {} does not fit int64", bits);
      return static_cast<int64_t>(bits);
    });
  }
};

}  // namespace

Encoding encoding_of(DType type) {
  constexpr Encoding::Kind kKinds[] = {Encoding::Bool, Encoding::Unsigned, Encoding::Signed, Encoding::Float,
                                       Encoding::Float};
  return {kKinds[static_cast<int>(type)], element_size(type)};
}

Tensor decode(const Tensor& bytes, int64_t offset, Encoding encoding, const Shape& shape) {
  const auto [kind, size, big_endian] = encoding;
  require(size >= 1 && size <= 8, "elements of {} bytes are not supported", size);
  const int64_t wanted = shape.numel() * size;
  const int64_t present = bytes.numel() - offset;
  require(present == wanted, "it is {}: the shape {} takes {} bytes after offset {}, and there are {}",
          present < wanted ? "cut short" : "too long", shape, wanted, offset, present);

  const Source source{bytes, offset, big_endian && size > 1, shape};
  if (kind == Encoding::Bool && size == 1) return source.read<std::uint8_t>([](auto bits) { return bits != 0; });
  if (kind == Encoding::Unsigned && size == 1) return source.as_is<std::uint8_t, std::uint8_t>();
  if (kind == Encoding::Float && size == 2) return source.read<std::uint16_t>(from_half);
  if (kind == Encoding::Float && size == 4) return source.as_is<float, std::uint32_t>();
  if (kind == Encoding::Float && size == 8) return source.as_is<double, std::uint64_t>();
  if (kind == Encoding::BrainFloat && size == 2) {
    return source.read<std::uint16_t>([](std::uint32_t bits) { return std::bit_cast<float>(bits << 16); });
  }
  if (const bool is_signed = kind == Encoding::Signed; is_signed || kind == Encoding::Unsigned) {
    if (size == 1) return source.integers<std::uint8_t>(is_signed);
    if (size == 2) return source.integers<std::uint16_t>(is_signed);
    if (size == 4) return source.integers<std::uint32_t>(is_signed);
    if (size == 8) return source.integers<std::uint64_t>(is_signed);
  }
  fail("the element type {}{} is not supported", static_cast<char>(kind), size);
}

}  // namespace backtape::data
