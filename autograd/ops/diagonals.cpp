#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

#include <algorithm>

namespace backtape {
namespace {

using namespace detail;

/// Takes a diagonal out of the last two axes, or puts one in.
struct Diagonal {
  static constexpr kinds::Rearrangement kind{"diagonal"};
  int64_t offset, rows, columns;
  bool embeds;

  Tensor view_in(const Tensor& x) const {
    const int64_t length =
        std::max<int64_t>(offset > 0 ? std::min(rows, columns - offset) : std::min(rows + offset, columns), 0);
    const auto [down, across] = std::pair(x.strides()[-2], x.strides()[-1]);
    return view(x, x.shape().without(-1).with(-1, length), x.strides().without(-1).with(-1, down + across),
                length == 0  ? 0
                : offset > 0 ? offset * across
                             : -offset * down);
  }
  Tensor run(const Tensor& x) const {
    if (!embeds) return view_in(x);
    Tensor result = zeros(x.shape().with(-1, rows).inserted(x.dim(), columns), x.dtype());
    copy_into(view_in(result), x);
    return result;
  }
  void transpose(ReverseStep& step) const {
    step.give(0, dispatch(Diagonal{offset, rows, columns, !embeds}, step.grad()));
  }
  static Values batch(const BatchStep& step) { return batch_unchanged(step); }
  auto attributes() const { return std::tie(offset, rows, columns, embeds); }
};

bool are_last(const Tensor& x, int64_t first, int64_t second) {
  return wrap_axis(first, x.shape()) == x.dim() - 2 && wrap_axis(second, x.shape()) == x.dim() - 1;
}

}  // namespace

Tensor diagonal(const Input& x, Integer offset, Axis first, Axis second) {
  const OpScope scope("diagonal", x.where);
  const Tensor moved = are_last(x, first, second) ? Tensor(x) : movedim(x, {int64_t{first}, int64_t{second}}, {-2, -1});
  const auto [rows, columns] = std::pair(moved.size(-2), moved.size(-1));
  return dispatch(Diagonal{std::clamp<int64_t>(offset, -rows, columns), rows, columns, false}, moved);
}

Tensor diag_embed(const Input& x, Integer offset, Axis first, Axis second) {
  const OpScope scope("diag_embed", x.where);
  require(x.dim() > 0 && offset > -INT32_MAX && offset < INT32_MAX, "cannot put {} on the diagonal {}", x.shape(),
          offset);
  const int64_t size = x.size(-1) + std::abs(int64_t{offset});
  const Tensor result = dispatch(Diagonal{offset, size, size, true}, x);
  return are_last(result, first, second) ? result : movedim(result, {-2, -1}, {int64_t{first}, int64_t{second}});
}

Tensor diag(const Input& x, Integer offset) {
  const OpScope scope("diag", x.where);
  require(x.dim() == 1 || x.dim() == 2, "takes a vector or a matrix, not {}", x.shape());
  return x.dim() == 1 ? diag_embed(x, offset) : diagonal(x, offset).clone();
}

Tensor trace(const Input& x) {
  const OpScope scope("trace", x.where);
  require(x.dim() == 2, "takes a matrix, not {}", x.shape());
  return sum(diagonal(x));
}

}  // namespace backtape
