#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/gather.h>
#include <backtape/autograd/ops/raw.h>

namespace backtape {
namespace {

using detail::data;

/// Calls `body(rows, byte offset)` on bands of the rows along `axis`, which is last in memory.
void for_rows(const Tensor& x, int64_t axis, const auto& body) {
  if (x.numel() == 0) return;
  const int64_t length = x.shape()[axis];
  const int64_t rows = x.numel() / length;
  kernels::parallel_for(rows, rows * (30 + 2 * length), [&](int64_t begin, int64_t end) {
    body(end - begin, begin * length * element_size(x.dtype()));
  });
}

Tensor input_gradient(const Tensor& grad, const Tensor& y, int64_t axis, bool log) {
  if (is_grad_enabled()) return log ? grad - exp(y) * sum(grad, axis, true) : y * (grad - sum(grad * y, axis, true));
  const Tensor rows = detail::in_order(grad, detail::order_with_last(y.dim(), axis));
  Tensor result = detail::allocate_as(y, y.dtype());
  for_rows(y, axis, [&](int64_t count, int64_t at) {
    kernels::of(y.dtype()).softmax_gradient(count, y.shape()[axis], data(rows) + at, data(y) + at, data(result) + at,
                                            log);
  });
  return result;
}

Tensor normalized(const char* name, const Input& x, int64_t axis, bool log) {
  const OpScope scope(name, x.where);
  detail::require_floating(x);
  if (x.dim() == 0) return normalized(name, x.flatten(), axis, log).reshape({});
  axis = detail::wrap_axis(axis, x.shape());
  const Tensor rows = detail::in_order(x, detail::order_with_last(x.dim(), axis));
  Tensor result = detail::allocate_as(rows, x.dtype());
  for_rows(rows, axis, [&](int64_t count, int64_t at) {
    kernels::of(x.dtype()).softmax(count, x.shape()[axis], data(rows) + at, data(result) + at, log);
  });
  Saved y = save(result);
  return detail::record_builtin(name, std::move(result), wrt(x, [y = std::move(y), axis, log](const Tensor& grad) {
                                  return input_gradient(grad, *y, axis, log);
                                }));
}

}  // namespace

Tensor softmax(const Input& x, Axis axis) { return normalized("softmax", x, axis, false); }
Tensor log_softmax(const Input& x, Axis axis) { return normalized("log_softmax", x, axis, true); }

Tensor softmax_surprise(const Input& logits, const Tensor& labels) {
  const OpScope scope("softmax_surprise", logits.where);
  detail::require_floating(logits);
  require(logits.dim() == 2 && labels.shape() == Shape{logits.size(0)},
          "takes logits of [rows, classes] and labels of [rows], not {} and {}", logits.shape(), labels.shape());
  const int64_t classes = logits.size(1);
  const Tensor picks = detail::checked_indices(labels, classes, "label");
  const Tensor x = detail::row_major(logits);
  Tensor result = detail::allocate(labels.shape(), x.dtype());
  const Tensor slopes = detail::allocate_as(x, x.dtype());
  for_rows(x, 1, [&](int64_t count, int64_t at) {
    const int64_t first = at / element_size(x.dtype()) / classes;
    kernels::of(x.dtype()).softmax_surprise(count, classes, data(x) + at, data<int64_t>(picks) + first,
                                            data(result) + at / classes, data(slopes) + at);
  });
  return detail::record_builtin(
      "softmax_surprise", std::move(result),
      wrt(logits, [x = save(logits), picks = save(picks), slopes = save(slopes)](const Tensor& grad) {
        return (is_grad_enabled() ? softmax(*x, 1) - one_hot(*picks, x->size(1)) : *slopes) * grad.unsqueeze(1);
      }));
}

}  // namespace backtape
