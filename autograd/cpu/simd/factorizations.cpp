// The unblocked steps of cpu/factorizations.cpp. Eigen's public classes would bring in their own products too.

#include <backtape/autograd/cpu/scratch.h>
#include <backtape/autograd/cpu/simd/pack.h>

#include <Eigen/Cholesky>
#include <Eigen/LU>
#include <Eigen/QR>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

template <class T>
auto panel_of(int64_t rows, int64_t columns, void* a, int64_t stride) {
  using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic>;
  return Eigen::Map<Matrix, 0, Eigen::OuterStride<>>(static_cast<T*>(a), rows, columns, Eigen::OuterStride<>(stride));
}

template <class T>
[[gnu::flatten]] void substitute(int64_t size, int64_t columns, Block a, bool has_unit_diagonal, Block b) {
  using P = Pack<T>;
  const auto element = [&](int64_t i, int64_t j) {
    return P::splat(static_cast<const T*>(a.data)[i * a.row_stride + j * a.column_stride]);
  };
  for_each_pack<T>(columns, [&](int64_t column, int64_t lanes) {
    P x[kMostSubstituted];
    for (int64_t i = 0; i < size; ++i) {
      T* const row = static_cast<T*>(b.data) + i * b.row_stride + column;
      P rest = P::load(row, lanes);
      for (int64_t j = 0; j < i; ++j) rest = mul_add(-element(i, j), x[j], rest);
      x[i] = has_unit_diagonal ? rest : rest / element(i, i);
      x[i].store(row, lanes);
    }
  });
}

template <class T>
void add_factorizations_for(Kernels& kernels) {
  kernels.substitute = substitute<T>;
  kernels.cholesky = [](int64_t size, void* a, int64_t stride) {
    auto panel = panel_of<T>(size, size, a, stride);
    return Eigen::internal::llt_inplace<T, Eigen::Lower>::unblocked(panel) < 0;
  };
  kernels.lu = [](int64_t rows, int64_t columns, void* a, int64_t stride, int* swaps) {
    using Unblocked = Eigen::internal::partial_lu_impl<T, Eigen::ColMajor, int>;
    auto panel = panel_of<T>(rows, columns, a, stride);
    typename Unblocked::MatrixTypeRef reference(panel);
    int count = 0;
    Unblocked::unblocked_lu(reference, swaps, count);
  };
  kernels.householder = [](int64_t rows, int64_t columns, void* a, int64_t stride, void* factors) {
    auto panel = panel_of<T>(rows, columns, a, stride);
    Eigen::Map<Eigen::Matrix<T, Eigen::Dynamic, 1>> coefficients(static_cast<T*>(factors), smaller(rows, columns));
    const Scratch row(columns * int64_t{sizeof(T)});
    Eigen::internal::householder_qr_inplace_unblocked(panel, coefficients, static_cast<T*>(row.data()));
  };
}

}  // namespace

void add_factorizations(Table& table) {
  add_factorizations_for<float>(table.of[kFloat32]);
  add_factorizations_for<double>(table.of[kFloat64]);
}

}  // namespace backtape::kernels::BACKTAPE_ISA
