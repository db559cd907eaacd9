// Chains of plain arithmetic. A kernel for each op would spend its time on loads and stores.

#include <backtape/autograd/cpu/simd/tile.h>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

/// Takes kVectors vectors through the whole chain. A single one may be short.
template <class T, int kVectors>
HWY_INLINE void run_strip(const Link* link, const Link* end, const ChainOperand* operands, int64_t start,
                          int64_t lanes = Pack<T>::kLanes) {
  using P = Pack<T>;
  P values[kVectors];
  const auto for_each = [&](const auto& body) {
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) body(values[i], start + i * P::kLanes);
  };
  for_each([](P& value, int64_t) { value = 0; });
  for (; link != end; ++link) {
    T* const data = static_cast<T*>(operands[link->operand].data);
    const auto combine = [&](const auto& formula) {
      if (operands[link->operand].is_single)
        return for_each([&, other = P::splat(*data)](P& value, int64_t) { value = formula(value, other); });
      for_each([&](P& value, int64_t at) { value = formula(value, P::load(data + at, lanes)); });
    };
    switch (link->op) {
      case Link::Load: combine([](P, P other) { return other; }); break;
      case Link::Add: combine([](P value, P other) { return value + other; }); break;
      case Link::Sub: combine([](P value, P other) { return value - other; }); break;
      case Link::SubFrom: combine([](P value, P other) { return other - value; }); break;
      case Link::Mul: combine([](P value, P other) { return value * other; }); break;
      case Link::Div: combine([](P value, P other) { return value / other; }); break;
      case Link::DivInto: combine([](P value, P other) { return other / value; }); break;
      case Link::Neg: for_each([](P& value, int64_t) { value = -value; }); break;
      case Link::Square: for_each([](P& value, int64_t) { value = value * value; }); break;
      case Link::Store: for_each([&](P& value, int64_t at) { value.store(data + at, lanes); }); break;
    }
  }
}

template <class T>
[[gnu::flatten]] void run_chain(const Link* first, const Link* end, const ChainOperand* operands, int64_t count) {
  constexpr int64_t kLanes = Pack<T>::kLanes;
  constexpr int kLong = kRegisters / 2;
  constexpr int kShort = 4;
  int64_t start = 0;
  for (; start + kLong * kLanes <= count; start += kLong * kLanes) run_strip<T, kLong>(first, end, operands, start);
  for (; start + kShort * kLanes <= count; start += kShort * kLanes) run_strip<T, kShort>(first, end, operands, start);
  for (; start < count; start += kLanes) run_strip<T, 1>(first, end, operands, start, smaller(kLanes, count - start));
}

}  // namespace

void add_chains(Table& table) {
  table.of[kFloat32].run_chain = run_chain<float>;
  table.of[kFloat64].run_chain = run_chain<double>;
}

}  // namespace backtape::kernels::BACKTAPE_ISA
