// The steps of recurrent layers, but for their products. The gates come in PyTorch's order.

#include <backtape/autograd/cpu/simd/functions.h>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

/// Calls `body(at)` for each vector of the step. `at(array)` gives a place in a state that can be read or assigned to,
/// and `at(array, gate, gates in a row)` one among gates.
template <class T, class Body>
HWY_INLINE void for_each_unit(const CellStep& step, const Body& body) {
  struct Place {
    T* at;
    int64_t lanes;
    Pack<T> operator*() const { return Pack<T>::load(at, lanes); }
    void set(Pack<T> value) const { value.store(at, lanes); }
  };
  for (int64_t row = 0; row < step.rows; ++row) {
    for_each_pack<T>(step.units, [&](int64_t i, int64_t lanes) {
      body([&](void* array, int gate = 0, int gates = 1) {
        return Place{static_cast<T*>(array) + (gates * row + gate) * step.hidden + i, lanes};
      });
    });
  }
}

/// Input, forget, candidate, output.
template <class T>
[[gnu::flatten]] void lstm_cell(const CellStep& given) {
  const CellStep s = given;
  for_each_unit<T>(s, [&](const auto& at) {
    for (int i = 0; i < 4; ++i) {
      const Pack<T> total = *at(s.kept, i, 4) + *at(s.from_input, i, 4);
      at(s.kept, i, 4).set(i == 2 ? tanh(total) : sigmoid(total));
    }
  });
  for_each_unit<T>(s, [&](const auto& at) {
    const Pack<T> c = *at(s.kept, 1, 4) * *at(s.before) + *at(s.kept, 0, 4) * *at(s.kept, 2, 4);
    at(s.c).set(c);
    at(s.h).set(*at(s.kept, 3, 4) * tanh(c));
  });
}

template <class T>
[[gnu::flatten]] void lstm_cell_gradient(const CellStep& given) {
  using P = Pack<T>;
  const CellStep s = given;
  for_each_unit<T>(s, [&](const auto& at) {
    const P input = *at(s.kept, 0, 4);
    const P forget = *at(s.kept, 1, 4);
    const P candidate = *at(s.kept, 2, 4);
    const P output = *at(s.kept, 3, 4);
    const P squashed = tanh(*at(s.c));
    const P of_h = *at(s.h);
    const P of_c = *at(s.grad_c) + of_h * output * (1 - squashed * squashed);
    at(s.from_input, 0, 4).set(of_c * candidate * input * (1 - input));
    at(s.from_input, 1, 4).set(of_c * *at(s.before) * forget * (1 - forget));
    at(s.from_input, 2, 4).set(of_c * input * (1 - candidate * candidate));
    at(s.from_input, 3, 4).set(of_h * squashed * output * (1 - output));
    at(s.grad_before).set(*at(s.grad_before) + of_c * forget);
  });
}

/// Reset, update, candidate. The state's share of the candidate stays in the third place, and the candidate takes the
/// fourth.
template <class T>
[[gnu::flatten]] void gru_cell(const CellStep& given) {
  const CellStep s = given;
  for_each_unit<T>(s, [&](const auto& at) {
    for (int i = 0; i < 2; ++i) at(s.kept, i, 4).set(sigmoid(*at(s.kept, i, 4) + *at(s.from_input, i, 3)));
  });
  for_each_unit<T>(s, [&](const auto& at) {
    const Pack<T> candidate = tanh(*at(s.from_input, 2, 3) + *at(s.kept, 0, 4) * *at(s.kept, 2, 4));
    at(s.kept, 3, 4).set(candidate);
    at(s.h).set(candidate + *at(s.kept, 1, 4) * (*at(s.before) - candidate));
  });
}

template <class T>
[[gnu::flatten]] void gru_cell_gradient(const CellStep& given) {
  using P = Pack<T>;
  const CellStep s = given;
  for_each_unit<T>(s, [&](const auto& at) {
    const P reset = *at(s.kept, 0, 4);
    const P update = *at(s.kept, 1, 4);
    const P candidate = *at(s.kept, 3, 4);
    const P of_h = *at(s.h);
    const P of_candidate = of_h * (1 - update) * (1 - candidate * candidate);
    const P of_reset = of_candidate * *at(s.kept, 2, 4) * reset * (1 - reset);
    const P of_update = of_h * (*at(s.before) - candidate) * update * (1 - update);
    for (void* const gates : {s.from_input, s.from_state})
      at(gates, 0, 3).set(of_reset), at(gates, 1, 3).set(of_update);
    at(s.from_input, 2, 3).set(of_candidate);
    at(s.from_state, 2, 3).set(of_candidate * reset);
    at(s.grad_before).set(*at(s.grad_before) + of_h * update);
  });
}

template <class T>
void add_cells_for(Kernels& kernels) {
  kernels.cell = {lstm_cell<T>, gru_cell<T>};
  kernels.cell_gradient = {lstm_cell_gradient<T>, gru_cell_gradient<T>};
}

}  // namespace

void add_cells(Table& table) {
  add_cells_for<float>(table.of[kFloat32]);
  add_cells_for<double>(table.of[kFloat64]);
}

}  // namespace backtape::kernels::BACKTAPE_ISA
