// Chains of plain arithmetic. A kernel for each op would spend its time on loads and stores.

#include <backtape/autograd/cpu/simd/tile.h>

#include <utility>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

/// Takes some vectors through the whole chain. A single one may be short. They are no array, which would stay in
/// memory.
template <class T, class... Vectors>
HWY_INLINE void run_strip(const Link* link, const Link* end, const ChainOperand* operands, int64_t start, int64_t lanes,
                          Vectors... values) {
  using P = Pack<T>;
  const auto for_each = [&](const auto& body) {
    int64_t at = 0;
    ((values = body(values, at), at += P::kLanes), ...);
  };
  for (; link != end; ++link) {
    const ChainOperand operand = operands[link->operand];
    T* const data = static_cast<T*>(operand.data) + (operand.is_single ? 0 : start);
    const auto combine = [&](const auto& formula) {
      if (operand.is_single)
        return for_each([&, other = P::splat(*data)](P value, int64_t) { return formula(value, other); });
      for_each([&](P value, int64_t at) { return formula(value, P::load(data + at, lanes)); });
    };
    switch (link->op) {
      case Link::Load: combine([](P, P other) { return other; }); break;
      case Link::Add: combine([](P value, P other) { return value + other; }); break;
      case Link::Sub: combine([](P value, P other) { return value - other; }); break;
      case Link::SubFrom: combine([](P value, P other) { return other - value; }); break;
      case Link::Mul: combine([](P value, P other) { return value * other; }); break;
      case Link::Div: combine([](P value, P other) { return value / other; }); break;
      case Link::DivInto: combine([](P value, P other) { return other / value; }); break;
      case Link::Neg: for_each([](P value, int64_t) { return -value; }); break;
      case Link::Square: for_each([](P value, int64_t) { return value * value; }); break;
      case Link::Store: for_each([&](P value, int64_t at) { return value.store(data + at, lanes), value; }); break;
    }
  }
}

template <class T>
[[gnu::flatten]] void run_chain(const Link* first, const Link* end, const ChainOperand* operands, int64_t count) {
  constexpr int64_t kLanes = Pack<T>::kLanes;
  int64_t start = 0;
  const auto run_strips = [&]<size_t... kVector>(std::index_sequence<kVector...>) {
    for (constexpr int64_t kSize = sizeof...(kVector) * kLanes; start + kSize <= count; start += kSize) {
      run_strip<T>(first, end, operands, start, kLanes, Pack<T>(0.0 * kVector)...);
    }
  };
  run_strips(std::make_index_sequence<kRegisters == 32 ? 16 : 12>());
  run_strips(std::make_index_sequence<4>());
  for (; start < count; start += kLanes)
    run_strip<T>(first, end, operands, start, smaller(kLanes, count - start), Pack<T>(0));
}

}  // namespace

void add_chains(Table& table) {
  table.of[kFloat32].run_chain = run_chain<float>;
  table.of[kFloat64].run_chain = run_chain<double>;
}

}  // namespace backtape::kernels::BACKTAPE_ISA
