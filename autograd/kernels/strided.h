#pragma once

// Runs contiguous kernels over arrays of any layout, on several threads.

#include <backtape/autograd/kernels/table.h>
#include <backtape/autograd/shape.h>

#include <span>

namespace backtape::kernels {

struct Array {
  std::byte* data = nullptr;
  Shape strides;
  DType type = kFloat32;
};

/// An element-wise kernel with its parameter and its rough cost.
struct Map {
  MapKernel kernel = nullptr;  // null copies the one input
  double parameter = 0;
  int64_t cycles_per_8 = 2;  // for eight elements
};

inline constexpr int kMaxArrays = 4;

/// Computes arrays[0] from the others, all of the given shape.
void map(const Map& function, const Shape& shape, std::span<const Array> arrays);

/// Reduces contiguous [outer, length, inner] to [outer, inner], in an order that the shape alone decides.
void reduce(Reduction reduction, DType type, int64_t outer, int64_t length, int64_t inner, const std::byte* in,
            std::byte* out);

}  // namespace backtape::kernels
