// Products of vectors, and distances between them.

#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/indices.h>
#include <backtape/autograd/transforms/checkpoint.h>

#include <algorithm>
#include <cmath>

namespace backtape {
namespace {

using namespace detail;

/// Between the rows of matrices with the same batch axes.
struct EuclideanDistance {
  static constexpr kinds::Other kind{"cdist", kInputs | kResult};

  /// Distances stay the same about any centre, and about this one less cancels.
  static std::pair<Tensor, Tensor> centred(const Tensor& a, const Tensor& b) {
    if (a.numel() == 0) return {a, b};
    const Tensor centre = nan_to_num(mean(a.detach(), -2, true), 0, 0, 0);
    return {a - centre, b - centre};
  }
  /// |a|² + |b|² − 2 a·b, but for the pairs where that has lost digits.
  static Tensor run(const Tensor& a, const Tensor& b) {
    const auto [x, y] = centred(a, b);
    const auto squares = std::pair(row_major(sum(square(x), -1)), row_major(sum(square(y), -1)));
    const auto exact = std::pair(row_major(a), row_major(b));
    Tensor result = row_major(matmul(x, y.mT()));
    const auto finish = [&, rows = a.size(-2), columns = b.size(-2), width = a.size(-1)]<class T>(T* out) {
      parallel_for(squares.first.numel(), 4 * result.numel(), [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          for (int64_t other = row / rows * columns, at = row * columns; at < (row + 1) * columns; ++at, ++other) {
            const T size = data<T>(squares.first)[row] + data<T>(squares.second)[other];
            out[at] = size - 2 * out[at];
            if (out[at] > size / 16) continue;
            out[at] = 0;
            for (int64_t i = 0; i < width; ++i) {
              const T gap = data<T>(exact.first)[row * width + i] - data<T>(exact.second)[other * width + i];
              out[at] += gap * gap;
            }
          }
        }
      });
    };
    result.dtype() == kFloat32 ? finish(data<float>(result)) : finish(data<double>(result));
    return sqrt(std::move(result));
  }
  static void backward(ReverseStep& step) {
    const auto [a, b] = centred(step.input(0), step.input(1));
    const Tensor distances = step.value(0);
    const Tensor weights = step.grad() / where(distances == 0, INFINITY, distances);
    if (step.needs(0)) step.give(0, a * sum(weights, -1, true) - matmul(weights, b));
    if (step.needs(1)) step.give(1, b * sum(weights, -2).unsqueeze(-1) - matmul(weights.mT(), a));
  }
  static Values batch(const BatchStep& step) { return batch_unchanged(step); }
};

void require_vectors(const Tensor& a, const Tensor& b) {
  require(a.dim() == 1 && b.dim() == 1, "takes two vectors, not {} and {}", a.shape(), b.shape());
}

}  // namespace

Tensor dot(const Input& a, const Tensor& b) {
  const OpScope scope("dot", a.where);
  require_vectors(a, b);
  require(a.shape() == b.shape(), "cannot multiply {} by {}", a.shape(), b.shape());
  return sum(a * b);
}

Tensor outer(const Input& a, const Tensor& b) {
  const OpScope scope("outer", a.where);
  require_vectors(a, b);
  // A product's gradients need no array of the result's size.
  return is_floating(a.dtype()) && a.dtype() == b.dtype() ? matmul(a.unsqueeze(1), b.unsqueeze(0)) : a.unsqueeze(1) * b;
}

Tensor cross(const Input& a, const Tensor& b, Axis axis) {
  const OpScope scope("cross", a.where);
  axis = wrap_axis(axis, a.shape());
  require(a.dim() == b.dim() && a.size(axis) == 3 && b.size(axis) == 3,
          "{} and {} do not both have three elements along axis {}", a.shape(), b.shape(), axis);
  const Tensor next = tensor(std::array<int64_t, 3>{1, 2, 0});
  const auto turned = [&](const Tensor& x) { return slices_at(x, axis, next); };
  return turned(a * turned(b) - turned(a) * b);
}

Tensor kron(const Input& a, const Tensor& b) {
  const OpScope scope("kron", a.where);
  Shape first;
  Shape second;
  Shape shape;
  for (int64_t axis = -std::max(a.dim(), b.dim()); axis < 0; ++axis) {
    const auto [outside, inside] = std::pair(-axis <= a.dim() ? a.size(axis) : 1, -axis <= b.dim() ? b.size(axis) : 1);
    first.push_back(outside), first.push_back(1), second.push_back(1), second.push_back(inside);
    shape.push_back(outside * inside);
  }
  return (a.reshape(first) * b.reshape(second)).reshape(shape);
}

Tensor cdist(const Input& a, const Tensor& b, double p) {
  const OpScope scope("cdist", a.where);
  require(a.dim() >= 2 && b.dim() >= 2 && a.size(-1) == b.size(-1), "the rows of {} and {} do not have one width",
          a.shape(), b.shape());
  require_same_floating(a, b);
  const Shape batch = broadcast_shapes(a.shape().part(0, a.dim() - 2), b.shape().part(0, b.dim() - 2));
  const auto whole = [&](const Tensor& x) {
    return x.expand(batch.inserted(batch.size(), x.size(-2)).inserted(batch.size() + 1, x.size(-1)));
  };
  if (p == 2) return dispatch(EuclideanDistance{}, whole(a), whole(b));
  // The differences are made for a few rows at a time, and again in backward.
  const auto distances = [p](const Tensor& rows, const Tensor& others) {
    return norm(rows.unsqueeze(-2) - others.unsqueeze(-3), p, -1);
  };
  const int64_t band = std::max<int64_t>((1 << 20) / std::max<int64_t>(whole(b).numel(), 1), 1);
  if (a.size(-2) <= band || is_tracing()) return distances(a, b);
  Tensors parts = split(a, band, -2);
  for (Tensor& part : parts) part = checkpoint(distances, {part, b});
  return cat(parts, -2);
}

}  // namespace backtape
