#include <backtape/autograd/cpu/simd/functions.h>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

/// Calls `body(state, gate)` for each vector of the step. Both take an array, and `gate` a gate's
/// number too; they give a place that can be read or assigned to.
template <class T, class Body>
HWY_INLINE void for_each_unit(const LstmStep& step, const Body& body) {
  struct OutputRef {
    T* at;
    int64_t lanes;
    Pack<T> operator*() const { return Pack<T>::load(at, lanes); }
    void set(Pack<T> value) const { value.store(at, lanes); }
  };
  for (int64_t row = 0; row < step.rows; ++row) {
    for_each_pack<T>(step.hidden, [&](int64_t i, int64_t lanes) {
      body([&](void* array) { return OutputRef{static_cast<T*>(array) + row * step.hidden + i, lanes}; },
           [&](void* array, int gate) {
             return OutputRef{static_cast<T*>(array) + (4 * row + gate) * step.hidden + i, lanes};
           });
    });
  }
}

template <class T>
[[gnu::flatten]] void lstm_cell(const LstmStep& given) {
  const LstmStep s = given;
  for_each_unit<T>(s, [&](const auto& /*state*/, const auto& gate) {
    for (int i = 0; i < 4; ++i) gate(s.gates, i).set(i == 2 ? tanh(*gate(s.gates, i)) : sigmoid(*gate(s.gates, i)));
  });
  for_each_unit<T>(s, [&](const auto& state, const auto& gate) {
    const Pack<T> c = *gate(s.gates, 1) * *state(s.c_before) + *gate(s.gates, 0) * *gate(s.gates, 2);
    state(s.c).set(c);
    state(s.h).set(*gate(s.gates, 3) * tanh(c));
  });
}

template <class T>
[[gnu::flatten]] void lstm_cell_gradient(const LstmStep& given) {
  using P = Pack<T>;
  const LstmStep s = given;
  for_each_unit<T>(s, [&](const auto& state, const auto& gate) {
    const P input = *gate(s.gates, 0);
    const P forget = *gate(s.gates, 1);
    const P candidate = *gate(s.gates, 2);
    const P output = *gate(s.gates, 3);
    const P squashed = tanh(*state(s.c));
    const P of_h = *state(s.h);
    const P of_c = *state(s.grad_c) + of_h * output * (1 - squashed * squashed);
    gate(s.grad_gates, 0).set(of_c * candidate * input * (1 - input));
    gate(s.grad_gates, 1).set(of_c * *state(s.c_before) * forget * (1 - forget));
    gate(s.grad_gates, 2).set(of_c * input * (1 - candidate * candidate));
    gate(s.grad_gates, 3).set(of_h * squashed * output * (1 - output));
    state(s.grad_c_before).set(*state(s.grad_c_before) + of_c * forget);
  });
}

}  // namespace

void add_lstm(Table& table) {
  table.of[kFloat32].lstm_cell = lstm_cell<float>;
  table.of[kFloat64].lstm_cell = lstm_cell<double>;
  table.of[kFloat32].lstm_cell_gradient = lstm_cell_gradient<float>;
  table.of[kFloat64].lstm_cell_gradient = lstm_cell_gradient<double>;
}

}  // namespace backtape::kernels::BACKTAPE_ISA
