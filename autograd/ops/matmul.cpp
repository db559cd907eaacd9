#include <backtape/autograd/cpu/product.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

namespace backtape {
namespace {

using namespace detail;

kernels::Block matrix_of(const Tensor& x) { return {data(x), x.strides()[x.dim() - 2], x.strides().back()}; }

/// The product of two batches of matrices.
Tensor product(const Tensor& a, const Tensor& b) {
  const Shape batch = broadcast_shapes(a.shape().part(0, a.dim() - 2), b.shape().part(0, b.dim() - 2));
  const DType type = a.dtype();
  kernels::Product each{.m = a.size(-2), .n = b.size(-1), .k = a.size(-1), .a = matrix_of(a), .b = matrix_of(b)};
  Tensor result = allocate(batch.inserted(batch.size(), each.m).inserted(batch.size() + 1, each.n), type);
  each.c = matrix_of(result);
  const auto batch_strides = [&](const Tensor& x) {
    return broadcast_strides(x.shape().part(0, x.dim() - 2), x.strides().part(0, x.dim() - 2), batch);
  };
  const Shape a_strides = batch_strides(a);
  const Shape b_strides = batch_strides(b);
  const int64_t count = result.numel() == 0 ? 0 : batch.numel();
  const int64_t size = element_size(type);
  // A few large products share out their own rows; many share out the batch.
  const int64_t cycles = count < 4 * int64_t{get_num_threads()} && count % get_num_threads() != 0
                             ? 0
                             : count * (100 + kernels::product_cycles(type, each.m, each.n, each.k));

  parallel_for(count, cycles, [&](int64_t begin, int64_t end) {
    kernels::Product one = each;
    const auto start_of = [&](const Tensor& x, int64_t i, const Shape& strides) {
      return data(x) + (each.k == 0 ? 0 : batch.size() == 1 ? i * strides[0] : offset_of(i, batch, strides)) * size;
    };
    for (int64_t i = begin; i < end; ++i) {
      one.a.data = start_of(a, i, a_strides);
      one.b.data = start_of(b, i, b_strides);
      one.c.data = data(result) + i * each.m * each.n * size;
      kernels::multiply(type, one);
    }
  });
  return result;
}

bool is_column_major(const Tensor& x) { return x.strides().back() != 1 && x.strides()[x.dim() - 2] == 1; }

/// a b in either memory order. A gradient is made in its input's, so that optimizers walk both alike. Those of many
/// examples go to no optimizer, and are mostly flattened.
Tensor matmul_in_order(const Tensor& a, const Tensor& b, bool column_major) {
  return column_major && !(is_transforming() && (is_batched(a) || is_batched(b))) ? matmul(b.mT(), a.mT()).mT()
                                                                                  : matmul(a, b);
}

struct Matmul {
  static constexpr kinds::Bilinear kind{"matmul"};
  bool is_column_major[2];

  static Tensor run(const Tensor& a, const Tensor& b) { return product(a, b); }
  void transpose(ReverseStep& step) const {
    if (step.needs(0)) step.give(0, matmul_in_order(step.grad(), step.input(1).mT(), is_column_major[0]));
    if (step.needs(1)) step.give(1, matmul_in_order(step.input(0).mT(), step.grad(), is_column_major[1]));
  }
  static Tensor batch(const BatchStep& step) {
    const int64_t rank = std::max(step.example_rank(0), step.example_rank(1));
    const Tensor a = step.aligned(0, rank);
    const Tensor b = step.aligned(1, rank);
    // One matrix times each example's column is one product, with the columns as rows.
    return a.dim() == 2 && b.size(-1) == 1 ? matmul(b.mT(), a.mT()).mT() : matmul(a, b);
  }
  auto attributes() const { return std::tie(is_column_major); }
};

/// x weightᵀ + bias, for a matrix x.
struct Affine {
  static constexpr kinds::Bilinear kind{"linear"};
  bool is_weight_column_major;

  static Tensor run(const Tensor& x, const Tensor& weight, const Tensor& bias) {
    Tensor result = allocate({x.size(0), weight.size(0)}, x.dtype());
    const Tensor addend = bias.defined() ? row_major(bias) : Tensor();
    kernels::multiply(x.dtype(), {.m = x.size(0),
                                  .n = weight.size(0),
                                  .k = x.size(1),
                                  .a = matrix_of(x),
                                  .b = matrix_of(weight).transposed(),
                                  .c = matrix_of(result),
                                  .bias = bias.defined() ? data(addend) : nullptr});
    return result;
  }
  void transpose(ReverseStep& step) const {
    if (step.needs(0)) step.give(0, matmul(step.grad(), step.input(1)));
    if (step.needs(1)) step.give(1, matmul_in_order(step.grad().mT(), step.input(0), is_weight_column_major));
    step.give(2, step.grad());
  }
  static Tensor batch(const BatchStep& step) {
    const Tensor& x = step.inputs[0];
    if (step.is_mapped[1] + step.is_mapped[2] == 0) return linear(x, step.inputs[1], step.inputs[2]);
    const Tensor product = matmul(x, step.inputs[1].mT());
    return step.inputs[2].defined() ? product + step.aligned(2, 2) : product;
  }
  auto attributes() const { return std::tie(is_weight_column_major); }
};

/// Applies an op on matrices to the rows of any tensor.
Tensor on_rows(const Tensor& x, const auto& op) {
  const Shape leading = x.shape().part(0, x.dim() - 1);
  const Tensor rows = op(x.reshape({leading.numel(), x.size(-1)}));
  return rows.reshape(leading.inserted(leading.size(), rows.size(1)));
}

}  // namespace

Tensor matmul(const Input& a, const Tensor& b) {
  const OpScope scope("matmul", a.where);
  require(a.dim() > 0 && b.dim() > 0 && a.size(-1) == b.size(b.dim() == 1 ? 0 : -2), "cannot multiply {} by {}",
          a.shape(), b.shape());
  require_same_floating(a, b);
  if (a.dim() == 1 && b.dim() == 1) return sum(a * b);
  if (b.dim() == 1) return matmul(a, b.unsqueeze(1)).squeeze(-1);
  if (a.dim() == 1) return matmul(a.unsqueeze(0), b).squeeze(-2);
  if (a.dim() > 2 && b.dim() == 2) return on_rows(a, [&](const Tensor& rows) { return matmul(rows, b); });
  for (int64_t axis = -3; -axis <= std::min(a.dim(), b.dim()); --axis) {
    require(a.size(axis) == b.size(axis) || a.size(axis) == 1 || b.size(axis) == 1,
            "cannot broadcast the batches of {} and {}", a.shape(), b.shape());
  }
  if (a.size(-1) == 1 && is_tracing()) return a * b;  // an outer product, which can then be fused
  return dispatch(Matmul{{is_column_major(a), is_column_major(b)}}, a, b);
}

Tensor linear(const Input& x, const Tensor& weight, const Tensor& bias) {
  const OpScope scope("linear", x.where);
  require(weight.dim() == 2 && x.dim() > 0 && x.size(-1) == weight.size(1),
          "an input of shape {} does not fit a weight of {}, which is [out, in]", x.shape(), weight.shape());
  if (bias.defined()) {
    require(bias.shape() == Shape{weight.size(0)}, "a bias of shape {} does not fit a weight of {}", bias.shape(),
            weight.shape());
  }
  require_same_floating(x, weight);
  require_same_floating(x, bias);
  if (x.dim() != 2) return on_rows(x, [&](const Tensor& rows) { return linear(rows, weight, bias); });
  return dispatch(Affine{is_column_major(weight)}, x, weight, bias);
}

}  // namespace backtape
