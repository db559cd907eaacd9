#pragma once

// What the primitives of linalg.h share: batches of matrices, and errors that name one.

#include <backtape/autograd/cpu/factorizations.h>
#include <backtape/autograd/linalg.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

#include <atomic>

namespace backtape::detail {

inline Shape batch_of(const Tensor& x) { return x.shape().part(0, x.dim() - 2); }

template <class T>
kernels::Matrix<T> matrix_at(const Tensor& x, int64_t index) {
  const int64_t last = x.dim() - 1;
  const auto [rows, columns] = std::pair(x.shape()[last - 1], x.shape()[last]);
  const int64_t offset = last == 2           ? index * x.strides()[0]
                         : x.is_contiguous() ? index * rows * columns
                                             : offset_of(index, batch_of(x), x.strides());
  return {data<T>(x) + offset, rows, columns, x.strides()[last - 1], x.strides()[last]};
}

inline void require_matrices(const Tensor& x) {
  require(x.dim() >= 2, "takes a matrix or a batch of them, not {}", x.shape());
  require_floating(x);
}

inline void require_square(const Tensor& x) {
  require_matrices(x);
  require(x.size(-2) == x.size(-1), "takes square matrices, not {}", x.shape());
}

/// Throws a LinAlgError that says which of the matrices has the fault.
[[noreturn]] void fail_at(const Tensor& matrices, int64_t index, const char* fault);

/// Calls `body<T>(index)` for each matrix of x, whose work grows with its area times `depth`. If that returns false,
/// the first such matrix is said to have the fault.
void for_each_matrix(const Tensor& x, int64_t depth, const char* fault, const auto& body) {
  const int64_t count = batch_of(x).numel();
  // A few large matrices share out their own products.
  const int64_t each = 300 + x.size(-2) * x.size(-1) * depth / 4;
  const int64_t cycles = count % get_num_threads() != 0 && count < 4 * int64_t{get_num_threads()} ? 0 : count * each;
  std::atomic<int64_t> first_faulty = count;
  parallel_for(count, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (x.dtype() == kFloat32 ? body.template operator()<float>(i) : body.template operator()<double>(i)) continue;
      for (int64_t known = first_faulty; i < known && !first_faulty.compare_exchange_weak(known, i);) {
      }
      return;
    }
  });
  if (first_faulty < count) fail_at(x, first_faulty, fault);
}

/// The identity that fits the rows of x.
inline Tensor identity_for(const Tensor& x) { return eye(x.size(-2), x.dtype()); }
/// Numbers, one for each matrix, as they broadcast to those.
inline Tensor for_matrices(const Tensor& numbers) { return numbers.reshape(joined(numbers.shape(), {1, 1})); }

/// The base of a primitive that takes any batch as it is.
struct OverMatrices {
  static Values batch(const BatchStep& step) { return batch_unchanged(step); }
};

/// Calls `solver(a, b)` on matrices with one batch, for a b that is a vector or matrices. A single a takes all the
/// right sides at once.
Tensor for_right_sides(const Tensor& a, const Tensor& b,
                       const std::function<Tensor(const Tensor&, const Tensor&)>& solver);

/// The factors of kernels::lu, which have no derivative. The ops that use them take the matrix too, for theirs.
struct LuFactors {
  explicit LuFactors(const Tensor& a);
  LuFactors(Tensor both, Tensor order, Tensor faults)
      : packed(std::move(both)), rows(std::move(order)), is_singular(std::move(faults)) {}

  Tensor packed;
  Tensor rows;
  Tensor sign;
  Tensor is_singular;
};

/// The inverse of a, from its factors.
Tensor inverse_from(const Tensor& a, const LuFactors& factors);

}  // namespace backtape::detail
