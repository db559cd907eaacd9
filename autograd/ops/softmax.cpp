#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

namespace backtape {
namespace {

using namespace detail;

/// Calls `body(rows, byte offset)` on bands of the rows along `axis`, which is last in memory.
void for_rows(const Tensor& x, int64_t axis, const auto& body) {
  if (x.numel() == 0) return;
  const int64_t length = x.shape()[axis];
  const int64_t rows = x.numel() / length;
  parallel_for(rows, rows * (30 + 2 * length),
               [&](int64_t begin, int64_t end) { body(end - begin, begin * length * element_size(x.dtype())); });
}

struct Softmax {
  kinds::Other kind;
  int64_t axis;
  bool log;

  Tensor run(const Tensor& x) const {
    const Tensor rows = in_order(x, order_with_last(x.dim(), axis));
    Tensor result = allocate_as(rows, x.dtype());
    for_rows(rows, axis, [&](int64_t count, int64_t at) {
      kernels::of(x.dtype()).softmax(count, x.shape()[axis], data(rows) + at, data(result) + at, log);
    });
    return result;
  }
  void backward(ReverseStep& step) const {
    const Tensor& g = step.grad();
    const Tensor y = step.value(0);
    if (!is_final()) return step.give(0, log ? g - exp(y) * sum(g, axis, true) : y * (g - sum(g * y, axis, true)));
    const Tensor rows = in_order(g, order_with_last(y.dim(), axis));
    Tensor out = allocate_as(y, y.dtype());
    for_rows(y, axis, [&](int64_t count, int64_t at) {
      kernels::of(y.dtype()).softmax_gradient(count, y.shape()[axis], data(rows) + at, data(y) + at, data(out) + at,
                                              log);
    });
    step.give(0, std::move(out));
  }
  Softmax batched(int64_t /*size*/) const { return {kind, axis + 1, log}; }
  auto attributes() const { return std::tie(axis); }
};

/// The residual is each loss's slope by its row.
struct CrossEntropy {
  static constexpr kinds::Fused kind{"softmax_cross_entropy"};
  static constexpr size_t kValueCount = 2;

  static std::array<Tensor, 2> run(const Tensor& logits, const Tensor& targets) {
    const Tensor x = row_major(logits);
    const Tensor labels = row_major(targets);
    const int64_t classes = x.size(1);
    Tensor losses = allocate(labels.shape(), x.dtype());
    Tensor slopes = allocate_as(x, x.dtype());
    for_rows(x, 1, [&](int64_t count, int64_t at) {
      const int64_t first = at / element_size(x.dtype()) / classes;
      kernels::of(x.dtype()).cross_entropy(count, classes, data(x) + at, data<int64_t>(labels) + first,
                                           data(losses) + at / classes, data(slopes) + at);
    });
    return {std::move(losses), std::move(slopes)};
  }
  static void backward(ReverseStep& step) { step.give(0, step.value(1) * step.grad().unsqueeze(1)); }
  static Tensor composed(const Tensor& logits, const Tensor& labels) {
    return -gather(log_softmax(logits, 1), 1, labels.unsqueeze(1)).squeeze(1);
  }
  static Values batch(const BatchStep& step) { return batch_by_folding(step); }
};

Tensor normalized(const char* name, const Input& x, int64_t axis, bool log) {
  const OpScope scope(name, x.where);
  require_floating(x);
  if (x.dim() == 0) return normalized(name, x.flatten(), axis, log).reshape({});
  return dispatch(Softmax{{name, kResult}, wrap_axis(axis, x.shape()), log}, x);
}

}  // namespace

Tensor softmax(const Input& x, Axis axis) { return normalized("softmax", x, axis, false); }
Tensor log_softmax(const Input& x, Axis axis) { return normalized("log_softmax", x, axis, true); }

Tensor softmax_cross_entropy(const Input& logits, const Tensor& labels) {
  const OpScope scope("softmax_cross_entropy", logits.where);
  require_floating(logits);
  require(logits.dim() == 2 && labels.shape() == Shape{logits.size(0)},
          "takes logits of [rows, classes] and labels of [rows], not {} and {}", logits.shape(), labels.shape());
  return dispatch(CrossEntropy{}, logits, checked_indices(labels, logits.size(1), "label"));
}

}  // namespace backtape
