#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape {

/// One number for all the axes of a signal, an image or a volume; or one for each, as in {down, across}.
template <class T>
class PerAxis {
 public:
  /// None is given.
  PerAxis() = default;
  PerAxis(T all) : items_{all, all, all}, count_(1) {}
  PerAxis(T down, T across) : items_{down, across}, count_(2) {}
  PerAxis(T deep, T down, T across) : items_{deep, down, across}, count_(3) {}

  bool empty() const { return count_ == 0; }
  /// The number for one of so many axes.
  T at(int64_t axis, int64_t axes) const {
    require(count_ == 1 || count_ == axes, "{} sizes were given for {} axes", count_, axes);
    return items_[axis];
  }

 private:
  T items_[3] = {};
  int count_ = 0;
};
using SpatialSize = PerAxis<int64_t>;

/// How much a convolution adds on each side: numbers, "valid" for none, or "same" to keep the size.
class Padding : public SpatialSize {
 public:
  using SpatialSize::SpatialSize;
  Padding(SpatialSize sizes) : SpatialSize(sizes) {}
  template <std::size_t kLength>
  Padding(const char (&name)[kLength]) : SpatialSize(0), is_same(std::string_view(name) == "same") {
    require(is_same || std::string_view(name) == "valid", R"(a padding is "same", "valid" or numbers, not "{}")", name);
  }

  bool is_same = false;
};

}  // namespace backtape
