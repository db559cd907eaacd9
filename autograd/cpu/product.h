#pragma once

#include <backtape/autograd/cpu/table.h>

namespace backtape::kernels {

/// Computes a matrix product on several threads, with the same bits for any number of them.
void multiply(DType type, const Product& product);

/// A product's rough cost, for parallel_for.
inline int64_t product_cycles(DType type, int64_t m, int64_t n, int64_t k) {
  return m * (n + 4) * (k + 8) * element_size(type) / 64;
}

}  // namespace backtape::kernels
