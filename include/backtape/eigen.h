#pragma once

// Tensors to and from Eigen matrices and vectors, in either storage order.

#include <backtape/autograd/ops/factories.h>

#include <Eigen/Core>

namespace backtape {

/// An Eigen::Map with any strides, which keeps its tensor alive.
template <class Matrix>
class EigenView : public Eigen::Map<Matrix, Eigen::Unaligned, Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>> {
  using Map = Eigen::Map<Matrix, Eigen::Unaligned, Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>>;
  using T = typename Matrix::Scalar;

 public:
  explicit EigenView(const Tensor& x) : Map(map_of(x)), tensor_(x.detach()) {}
  EigenView(const EigenView&) = default;
  ~EigenView() = default;
  /// Assignment writes the elements.
  using Map::operator=;
  EigenView& operator=(const EigenView& other) {
    Map::operator=(other);
    return *this;
  }

 private:
  static Map map_of(const Tensor& x) {
    require(x.dtype() == dtype_of<T> && (x.dim() == 1 || x.dim() == 2),
            "Eigen cannot see a {} {} tensor as a matrix of {}", x.dtype(), x.shape(), dtype_of<T>);
    const bool is_vector = x.dim() == 1;
    return {const_cast<T*>(x.data_ptr<T>()),
            x.size(0),
            is_vector ? 1 : x.size(1),
            {is_vector ? x.size(0) : x.strides()[1], x.strides()[0]}};
  }

  Tensor tensor_;
};

/// A matrix, or a vector as a column, without a copy.
template <Element T>
EigenView<const Eigen::MatrixX<T>> as_eigen(const Tensor& x) {
  return EigenView<const Eigen::MatrixX<T>>(x);
}

/// The same for writing. It counts as a change in place, which the tape does not record.
template <Element T>
EigenView<Eigen::MatrixX<T>> as_mutable_eigen(const Tensor& x) {
  x.mutable_data_ptr();
  return EigenView<Eigen::MatrixX<T>>(x);
}

/// A copy of any matrix, array or expression. Eigen's vectors give one axis.
template <class Derived>
Tensor from_eigen(const Eigen::DenseBase<Derived>& values) {
  using T = typename Derived::Scalar;
  const Tensor result = zeros({values.rows(), values.cols()}, dtype_of<T>);
  with_type(result.dtype(), [&]<class Stored>() {
    as_mutable_eigen<Stored>(result) = values.derived().matrix().template cast<Stored>();
  });
  return Derived::IsVectorAtCompileTime ? result.flatten() : result;
}

/// A tensor on the memory of a matrix or of a named block, as `from_blob` gives.
template <class Derived>
Tensor wrap_eigen(Eigen::DenseBase<Derived>& values) {
  Derived& matrix = values.derived();
  const Shape shape = Derived::IsVectorAtCompileTime ? Shape(matrix.size()) : Shape(matrix.rows(), matrix.cols());
  const Shape strides =
      Derived::IsVectorAtCompileTime ? Shape(matrix.innerStride()) : Shape(matrix.rowStride(), matrix.colStride());
  return from_blob(std::span(matrix.data(), static_cast<std::size_t>(detail::extent(shape, strides))), shape, strides);
}

}  // namespace backtape
