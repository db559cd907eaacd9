#pragma once

#include <backtape/autograd/dtype.h>
#include <backtape/autograd/error.h>

#include <cstddef>
#include <iosfwd>
#include <span>
#include <string>

namespace backtape {

/// The most axes that a tensor can have.
inline constexpr int64_t kMaxRank = 8;

/// An argument that takes whole numbers only, where C++ would convert a real number or a bool without a word.
class Integer {
 public:
  template <class T>
    requires((std::integral<T> && !std::same_as<T, bool>) || (std::is_enum_v<T> && std::convertible_to<T, int64_t>))
  constexpr Integer(T value) : value_(value) {}
  constexpr operator int64_t() const { return value_; }

 private:
  int64_t value_;
};

/// One of a tensor's axes; a negative one counts from the end.
using Axis = Integer;

/// An argument that takes a bool only, so that `sum(x, 0, 1)` does not take its second axis for `keepdim`.
class Flag {
 public:
  constexpr Flag(std::same_as<bool> auto value) : value_(value) {}
  constexpr operator bool() const { return value_; }

 private:
  bool value_;
};

/// An argument that takes a vector, an array or items in braces, without a copy.
template <class T>
class ArrayRef : public std::span<const T> {
 public:
  ArrayRef(std::initializer_list<T> items) : std::span<const T>(items.begin(), items.size()) {}
  template <std::convertible_to<std::span<const T>> Range>
  ArrayRef(const Range& items) : std::span<const T>(items) {}
  template <std::contiguous_iterator Iterator>
  ArrayRef(Iterator first, Iterator end) : std::span<const T>(first, end) {}
};

/// A short list of sizes, strides or axes, held inline. A negative index counts from the end.
class Shape {
 public:
  Shape() {}  // NOLINT(modernize-use-equals-default): that would fill the unused items
  Shape(const Shape& other) { *this = other; }
  // Item by item: a wide load of items that were just written one at a time would stall.
  Shape& operator=(const Shape& other) {  // NOLINT(bugprone-unhandled-self-assignment)
    size_ = other.size_;
    for (int64_t i = 0; i < kMaxRank && i < other.size_; ++i) items_[i] = other.items_[i];
    return *this;
  }
  ~Shape() = default;
  template <std::integral... Sizes>
    requires(sizeof...(Sizes) <= kMaxRank && (!std::same_as<Sizes, bool> && ...))
  Shape(Sizes... sizes) {
    ((items_[size_++] = static_cast<int64_t>(sizes)), ...);
  }
  explicit Shape(std::span<const int64_t> sizes) {
    for (const int64_t size : sizes) push_back(size);
  }
  /// `count` copies of `value`.
  static Shape filled(int64_t count, int64_t value);

  /// As for a std::vector.
  int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t operator[](Axis index) const { return items_[place_of(index)]; }
  int64_t& operator[](Axis index) { return items_[place_of(index)]; }
  int64_t back() const { return (*this)[size_ - 1]; }
  int64_t& back() { return (*this)[size_ - 1]; }
  const int64_t* begin() const& { return items_; }
  const int64_t* end() const& { return items_ + size_; }
  int64_t* begin() & { return items_; }
  int64_t* end() & { return items_ + size_; }
  void begin() const&& = delete;  // name the shape first
  void end() const&& = delete;

  void push_back(int64_t value) {
    require(size_ < kMaxRank, "a tensor has at most {} axes", kMaxRank);
    items_[size_++] = value;
  }
  /// Copies with one item changed, added or removed.
  Shape with(int64_t index, int64_t value) const;
  Shape inserted(int64_t index, int64_t value) const;
  Shape without(int64_t index) const;
  /// A copy of the items from `first` up to `last`.
  Shape part(int64_t first, int64_t last) const;

  /// The product of the sizes; throws if one is negative or the product is too large for memory.
  int64_t numel() const;

  friend bool operator==(const Shape& a, const Shape& b) {
    if (a.size_ != b.size_) return false;
    for (int64_t i = 0; i < a.size_; ++i) {
      if (a.items_[i] != b.items_[i]) return false;
    }
    return true;
  }

 private:
  int64_t place_of(int64_t index) const {
    if (static_cast<std::uint64_t>(index) < static_cast<std::uint64_t>(size_)) [[likely]] {
      return index;
    }
    return from_the_end(index);
  }
  [[gnu::cold]] int64_t from_the_end(int64_t index) const;

  int64_t size_ = 0;
  int64_t items_[kMaxRank];
};

/// "[2, 3]".
std::string to_string(const Shape& shape);
std::ostream& operator<<(std::ostream& stream, const Shape& shape);
std::ostream& operator<<(std::ostream& stream, DType type);

/// The shape of the result when NumPy's rules broadcast `a` against `b`.
Shape broadcast_shapes(const Shape& a, const Shape& b);

namespace detail {

/// Turns a negative axis into its index, and throws if `shape` (with `extra` more axes) lacks it.
int64_t wrap_axis(int64_t axis, const Shape& shape, int64_t extra = 0);

/// One list after the other.
Shape joined(Shape first, const Shape& second);

Shape contiguous_strides(const Shape& shape);

/// The axes from the slowest in memory to the fastest.
Shape memory_order(const Shape& shape, const Shape& strides);

/// Gapless strides that lay the axes out in `order`.
Shape strides_in_order(const Shape& shape, const Shape& order);

/// Whether the strides cover one gapless block, each element once.
bool is_dense(const Shape& shape, const Shape& strides);

/// The strides with which a tensor is read as the larger shape `target`.
Shape broadcast_strides(const Shape& shape, const Shape& strides, const Shape& target);

/// Elements from the first one to just past the last one.
int64_t extent(const Shape& shape, const Shape& strides);

/// Where the element that is `index`-th in row-major order lies.
inline int64_t offset_of(int64_t index, const Shape& shape, const Shape& strides) {
  int64_t offset = 0;
  for (int64_t axis = shape.size() - 1; axis >= 0 && index > 0; --axis) {
    offset += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return offset;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace detail
}  // namespace backtape

template <>
struct fmt::formatter<backtape::Integer> : fmt::formatter<std::int64_t> {};
template <>
struct fmt::formatter<backtape::Shape> : backtape::detail::ToStringFormatter {};
template <>
struct fmt::formatter<backtape::DType> : backtape::detail::ToStringFormatter {};
