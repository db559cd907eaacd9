#include <backtape/autograd/kernels/product.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/fused.h>
#include <backtape/autograd/ops/raw.h>

namespace backtape {
namespace {

/// The gates come in PyTorch's order: input, forget, candidate, output.
Tensor composed_lstm(const std::vector<Tensor>& inputs) {
  std::vector<Tensor> hs = {inputs[2]};
  std::vector<Tensor> cs = {inputs[3]};
  for (const Tensor& from_input : unbind(inputs[0])) {
    const std::vector<Tensor> gates = chunk(from_input + linear(hs.back(), inputs[1]), 4, 1);
    cs.push_back(sigmoid(gates[1]) * cs.back() + sigmoid(gates[0]) * tanh(gates[2]));
    hs.push_back(sigmoid(gates[3]) * tanh(cs.back()));
  }
  return stack({stack(hs), stack(cs)})[{Slice(), Slice(1)}];
}

/// Rows of the batch are independent, so each thread takes its own through all the steps, and never waits.
struct Recurrence {
  Tensor activated;  // [steps, batch, 4 × hidden]
  Tensor states;     // [2, 1 + steps, batch, hidden], the given state first

  int64_t steps() const { return activated.size(0); }
  int64_t hidden() const { return states.size(3); }

  /// A row of one step, in a row-major tensor of [steps, batch, any].
  static std::byte* row_at(const Tensor& x, int64_t step, int64_t row) {
    return detail::data(x) + (step * x.shape()[1] + row) * x.shape()[2] * element_size(x.dtype());
  }

  void for_rows(const auto& body) const {
    const int64_t batch = activated.size(1);
    kernels::parallel_for(batch, steps() * kernels::product_cycles(states.dtype(), batch, 4 * hidden(), hidden()),
                          body);
  }

  void forward(const Tensor& weight) const {
    const kernels::Kernels& table = kernels::of(states.dtype());
    const Tensor factors = detail::row_major(weight.mT());
    for_rows([&, h = states[0], c = states[1], width = hidden()](int64_t first, int64_t end) {
      for (int64_t step = 0; step < steps(); ++step) {
        table.multiply({.m = end - first,
                        .n = 4 * width,
                        .k = width,
                        .a = {row_at(h, step, first), width},
                        .b = {detail::data(factors), 4 * width},
                        .c = {row_at(activated, step, first), 4 * width},
                        .accumulates = true});
        table.lstm_cell({.rows = end - first,
                         .hidden = width,
                         .gates = row_at(activated, step, first),
                         .c_before = row_at(c, step, first),
                         .c = row_at(c, step + 1, first),
                         .h = row_at(h, step + 1, first)});
      }
    });
  }

  /// `slopes` is laid out as `states`. It starts as their gradient from above, and ends as the whole.
  Tensor backward(const Tensor& weight, const Tensor& slopes) const {
    const kernels::Kernels& table = kernels::of(states.dtype());
    const Tensor factors = detail::row_major(weight);
    Tensor of_gates = detail::allocate_as(activated, activated.dtype());
    for_rows([&, c = states[1], of_h = slopes[0], of_c = slopes[1], width = hidden()](int64_t first, int64_t end) {
      for (int64_t step = steps(); step-- > 0;) {
        table.lstm_cell_gradient({.rows = end - first,
                                  .hidden = width,
                                  .gates = row_at(activated, step, first),
                                  .c_before = row_at(c, step, first),
                                  .c = row_at(c, step + 1, first),
                                  .h = row_at(of_h, step + 1, first),
                                  .grad_c = row_at(of_c, step + 1, first),
                                  .grad_c_before = row_at(of_c, step, first),
                                  .grad_gates = row_at(of_gates, step, first)});
        table.multiply({.m = end - first,
                        .n = width,
                        .k = 4 * width,
                        .a = {row_at(of_gates, step, first), 4 * width},
                        .b = {detail::data(factors), width},
                        .c = {row_at(of_h, step, first), width},
                        .accumulates = true});
      }
    });
    return of_gates;
  }
};

Tensor fused_lstm(const Tensor& gates, const Tensor& weight, const Tensor& h, const Tensor& c) {
  const Recurrence run{detail::row_major_copy(gates),
                       detail::allocate({2, gates.size(0) + 1, h.size(0), h.size(1)}, gates.dtype())};
  detail::copy_into(run.states[{0, 0}], h);
  detail::copy_into(run.states[{1, 0}], c);
  run.forward(weight.detach());
  const auto rule = [inputs = std::array{save(gates), save(weight), save(h), save(c)}, activated = save(run.activated),
                     states = save(run.states)](BackwardStep& step) {
    if (is_grad_enabled())
      return detail::differentiate_composition(step, {*inputs[0], *inputs[1], *inputs[2], *inputs[3]}, composed_lstm);
    const Recurrence again{*activated, *states};
    const Tensor slopes = pad(step.grad(), {0, 0, 0, 0, 1, 0}).contiguous();
    const Tensor of_gates = again.backward(*inputs[1], slopes);
    if (step.needs(1))
      step.give(1, matmul(again.states[{0, Slice(0, -1)}].flatten(0, 1).mT(), of_gates.flatten(0, 1)).mT());
    step.give(0, of_gates);
    step.give(2, slopes[{0, 0}]);
    step.give(3, slopes[{1, 0}]);
  };
  return detail::record_builtin("lstm_recurrence", run.states[{Slice(), Slice(1)}].detach(), {&gates, &weight, &h, &c},
                                rule);
}

}  // namespace

Tensor lstm_recurrence(const Input& gates, const Tensor& weight, const Tensor& h, const Tensor& c) {
  const OpScope scope("lstm_recurrence", gates.where);
  require(gates.dim() == 3 && gates.size(0) > 0 && gates.size(2) > 0 && h.dim() == 2 && c.shape() == h.shape() &&
              gates.size(1) == h.size(0) && gates.size(2) == 4 * h.size(1) &&
              weight.shape() == Shape(gates.size(2), h.size(1)),
          "gates of shape {}, a weight of {} and states of {} and {} do not fit", gates.shape(), weight.shape(),
          h.shape(), c.shape());
  for (const Tensor* other : {&weight, &h, &c}) detail::require_same_floating(gates, *other);
  return gates.numel() == 0 ? composed_lstm({gates, weight, h, c}) : fused_lstm(gates, weight, h, c);
}

}  // namespace backtape
