#include <backtape/autograd/cpu/product.h>
#include <backtape/autograd/ops.h>
#include <backtape/autograd/ops/raw.h>

namespace backtape {
namespace {

using namespace detail;

/// Rows of the batch are independent, so each thread takes its own through all the steps, and never waits.
struct Recurrence {
  Tensor activated;  // [steps, batch, 4 × hidden]
  Tensor states;     // [2, 1 + steps, batch, hidden], the given state first

  int64_t steps() const { return activated.size(0); }
  int64_t hidden() const { return states.size(3); }

  /// A row of one step, in a row-major tensor of [steps, batch, any].
  static std::byte* row_at(const Tensor& x, int64_t step, int64_t row) {
    return data(x) + (step * x.shape()[1] + row) * x.shape()[2] * element_size(x.dtype());
  }

  void for_rows(const auto& body) const {
    const int64_t batch = activated.size(1);
    parallel_for(batch, steps() * kernels::product_cycles(states.dtype(), batch, 4 * hidden(), hidden()), body);
  }

  void forward(const Tensor& weight) const {
    const kernels::Kernels& table = kernels::of(states.dtype());
    const Tensor factors = row_major(weight.mT());
    for_rows([&, h = states[0], c = states[1], width = hidden()](int64_t first, int64_t end) {
      for (int64_t step = 0; step < steps(); ++step) {
        table.multiply({.m = end - first,
                        .n = 4 * width,
                        .k = width,
                        .a = {row_at(h, step, first), width},
                        .b = {data(factors), 4 * width},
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
    const Tensor factors = row_major(weight);
    Tensor of_gates = allocate_as(activated, activated.dtype());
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
                        .b = {data(factors), width},
                        .c = {row_at(of_h, step, first), width},
                        .accumulates = true});
      }
    });
    return of_gates;
  }
};

/// The gates come in PyTorch's order: input, forget, candidate, output. The residuals are a Recurrence.
struct Lstm {
  static constexpr kinds::Fused kind{"lstm_recurrence"};
  static constexpr size_t kValueCount = 3;

  static std::array<Tensor, 3> run(const Tensor& gates, const Tensor& weight, const Tensor& h, const Tensor& c) {
    const Recurrence all{row_major_copy(gates), allocate({2, gates.size(0) + 1, h.size(0), h.size(1)}, gates.dtype())};
    copy_into(all.states[{0, 0}], h);
    copy_into(all.states[{1, 0}], c);
    all.forward(weight);
    return {alias(all.states[{Slice(), Slice(1)}]), all.activated, all.states};
  }
  static void backward(ReverseStep& step) {
    const Recurrence all{step.value(1), step.value(2)};
    const Tensor slopes = pad(step.grad(), {0, 0, 0, 0, 1, 0}).contiguous();
    const Tensor of_gates = all.backward(step.input(1), slopes);
    if (step.needs(1))
      step.give(1, matmul(all.states[{0, Slice(0, -1)}].flatten(0, 1).mT(), of_gates.flatten(0, 1)).mT());
    step.give(0, of_gates);
    step.give(2, slopes[{0, 0}]);
    step.give(3, slopes[{1, 0}]);
  }
  static Tensor composed(const Tensor& all_gates, const Tensor& weight, const Tensor& h, const Tensor& c) {
    Tensors hs = {h};
    Tensors cs = {c};
    for (const Tensor& from_input : unbind(all_gates)) {
      const Tensors gates = chunk(from_input + linear(hs.back(), weight), 4, 1);
      cs.push_back(sigmoid(gates[1]) * cs.back() + sigmoid(gates[0]) * tanh(gates[2]));
      hs.push_back(sigmoid(gates[3]) * tanh(cs.back()));
    }
    return stack({stack(hs), stack(cs)})[{Slice(), Slice(1)}];
  }
  static Values batch(const BatchStep& step) {
    if (step.is_mapped[1] != 0) return {};
    return {
        step.unfolded(dispatch(Lstm{}, step.folded(0, 1), step.inputs[1], step.folded(2, 0), step.folded(3, 0)), 2)};
  }
};

}  // namespace

Tensor lstm_recurrence(const Input& gates, const Tensor& weight, const Tensor& h, const Tensor& c) {
  const OpScope scope("lstm_recurrence", gates.where);
  require(gates.dim() == 3 && gates.size(0) > 0 && gates.size(2) > 0 && h.dim() == 2 && c.shape() == h.shape() &&
              gates.size(1) == h.size(0) && gates.size(2) == 4 * h.size(1) &&
              weight.shape() == Shape(gates.size(2), h.size(1)),
          "gates of shape {}, a weight of {} and states of {} and {} do not fit", gates.shape(), weight.shape(),
          h.shape(), c.shape());
  for (const Tensor* other : {&weight, &h, &c}) require_same_floating(gates, *other);
  return gates.numel() == 0 ? Lstm::composed(gates, weight, h, c) : dispatch(Lstm{}, gates, weight, h, c);
}

}  // namespace backtape
