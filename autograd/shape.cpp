#include <backtape/autograd/shape.h>

#include <fmt/ranges.h>

#include <algorithm>

namespace backtape {

const char* to_string(DType type) {
  constexpr const char* kNames[] = {"bool", "uint8", "int64", "float32", "float64"};
  return kNames[static_cast<int>(type)];
}

Shape Shape::filled(int64_t count, int64_t value) {
  Shape result;
  for (int64_t i = 0; i < count; ++i) result.push_back(value);
  return result;
}

int64_t Shape::from_the_end(int64_t index) const { return detail::wrap_axis(index, *this); }

Shape Shape::with(int64_t index, int64_t value) const {
  Shape result = *this;
  result[index] = value;
  return result;
}

Shape Shape::inserted(int64_t index, int64_t value) const {
  index = detail::wrap_axis(index, *this, 1);
  Shape result = part(0, index);
  result.push_back(value);
  for (int64_t i = index; i < size_; ++i) result.push_back(items_[i]);
  return result;
}

Shape Shape::without(int64_t index) const {
  index = place_of(index);
  Shape result = part(0, index);
  for (int64_t i = index + 1; i < size_; ++i) result.push_back(items_[i]);
  return result;
}

Shape Shape::part(int64_t first, int64_t last) const {
  const int64_t from = first < 0 ? first + size_ : first;
  const int64_t to = last < 0 ? last + size_ : last;
  require(from >= 0 && from <= to && to <= size_, "the shape {} has no part from {} to {}", *this, first, last);
  return Shape(std::span(begin() + from, begin() + to));
}

int64_t Shape::numel() const {
  // Sizes of zero are left out of the bound, because strides multiply the other sizes.
  constexpr int64_t kMaxElements = int64_t{1} << 56;
  int64_t bound = 1;
  bool has_zero = false;
  for (const int64_t size : *this) {
    require(size >= 0, "the shape {} has a negative size", *this);
    has_zero |= size == 0;
    const bool overflows = __builtin_mul_overflow(bound, std::max<int64_t>(size, 1), &bound);
    require(!overflows && bound <= kMaxElements, "the shape {} has too many elements", *this);
  }
  return has_zero ? 0 : bound;
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape result = a.size() < b.size() ? b : a;
  for (int64_t i = 0; i < shorter.size(); ++i) {
    int64_t& size = result[result.size() - shorter.size() + i];
    require(size == shorter[i] || size == 1 || shorter[i] == 1, "cannot broadcast {} with {}", a, b);
    if (size == 1) size = shorter[i];
  }
  return result;
}

namespace detail {

int64_t wrap_axis(int64_t axis, const Shape& shape, int64_t extra) {
  const int64_t rank = shape.size() + extra;
  require(axis >= -rank && axis < rank, "axis {} is out of range for the shape {}", axis, shape);
  return axis < 0 ? axis + rank : axis;
}

Shape joined(Shape first, const Shape& second) {
  for (const int64_t item : second) first.push_back(item);
  return first;
}

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  int64_t stride = 1;
  for (int64_t axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

Shape memory_order(const Shape& shape, const Shape& strides) {
  // An insertion sort in which axes that take no room (broadcast, or of size 1) keep their places.
  Shape order = shape;
  for (int64_t axis = 0; axis < shape.size(); ++axis) order[axis] = axis;
  const auto takes_room = [&](int64_t axis) { return shape[axis] > 1 && strides[axis] != 0; };
  for (int64_t next = 1; next < shape.size(); ++next) {
    if (!takes_room(order[next])) continue;
    for (int64_t at = next, before = next - 1; before >= 0; --before) {
      if (!takes_room(order[before])) continue;
      if (strides[order[before]] >= strides[order[at]]) break;
      std::swap(order[before], order[at]);
      at = before;
    }
  }
  return order;
}

Shape strides_in_order(const Shape& shape, const Shape& order) {
  Shape strides = shape;
  int64_t stride = 1;
  for (int64_t i = shape.size() - 1; i >= 0; --i) {
    strides[order[i]] = stride;
    stride *= std::max<int64_t>(shape[order[i]], 1);
  }
  return strides;
}

bool is_dense(const Shape& shape, const Shape& strides) {
  const Shape dense = strides_in_order(shape, memory_order(shape, strides));
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != dense[axis]) return false;
  }
  return true;
}

Shape broadcast_strides(const Shape& shape, const Shape& strides, const Shape& target) {
  const int64_t added = target.size() - shape.size();
  require(added >= 0, "cannot broadcast {} to {}", shape, target);
  Shape result = Shape::filled(target.size(), 0);
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    const bool same = shape[axis] == target[added + axis];
    require(same || shape[axis] == 1, "cannot broadcast {} to {}", shape, target);
    if (same) result[added + axis] = strides[axis];
  }
  return result;
}

int64_t extent(const Shape& shape, const Shape& strides) {
  int64_t last = 0;
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) return 0;
    last += (shape[axis] - 1) * strides[axis];
  }
  return last + 1;
}

}  // namespace detail
}  // namespace backtape
