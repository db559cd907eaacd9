// The register machine's loop.

#include <backtape/autograd/cpu/simd/pack.h>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

template <class T>
const Instruction* run_machine(const Instruction* next, std::byte* registers, const MachineFunction* functions) {
  const hn::CappedTag<T, kMachineLanes> tag;
  using Vector = hn::Vec<decltype(tag)>;
  constexpr int kWidth = sizeof(Vector) / sizeof(T);  // a register takes two vectors where those are short
  constexpr uint32_t kOpcodeBits = 15;
  static_assert(static_cast<uint32_t>(Opcode::Stop) <= kOpcodeBits);
  const auto at = [registers](uint32_t offset) { return reinterpret_cast<T*>(registers + offset); };
  const auto truth = [tag](auto mask) { return hn::IfThenElseZero(mask, hn::Set(tag, 1)); };
  for (;; ++next) {
    T* const result = at(next->result_and_opcode & ~kOpcodeBits);
    // What a formula leaves unused is never loaded.
    const auto compute = [&](const auto& formula) {
      for (int i = 0; i < kMachineLanes; i += kWidth) {
        hn::StoreU(
            formula(hn::LoadU(tag, at(next->a) + i), hn::LoadU(tag, at(next->b) + i), hn::LoadU(tag, at(next->c) + i)),
            tag, result + i);
      }
    };
    using V = Vector;
    switch (static_cast<Opcode>(next->result_and_opcode & kOpcodeBits)) {
      case Opcode::Add: compute([](V a, V b, V) { return hn::Add(a, b); }); break;
      case Opcode::Sub: compute([](V a, V b, V) { return hn::Sub(a, b); }); break;
      case Opcode::Mul: compute([](V a, V b, V) { return hn::Mul(a, b); }); break;
      case Opcode::Div: compute([](V a, V b, V) { return hn::Div(a, b); }); break;
      case Opcode::Neg: compute([](V a, V, V) { return hn::Neg(a); }); break;
      case Opcode::MulAdd: compute([](V a, V b, V c) { return hn::Add(hn::Mul(a, b), c); }); break;
      case Opcode::MulSub: compute([](V a, V b, V c) { return hn::Sub(hn::Mul(a, b), c); }); break;
      case Opcode::NegMulAdd: compute([](V a, V b, V c) { return hn::Sub(c, hn::Mul(a, b)); }); break;
      case Opcode::Eq: compute([&](V a, V b, V) { return truth(hn::Eq(a, b)); }); break;
      case Opcode::Ne: compute([&](V a, V b, V) { return truth(hn::Not(hn::Eq(a, b))); }); break;
      case Opcode::Lt: compute([&](V a, V b, V) { return truth(hn::Lt(a, b)); }); break;
      case Opcode::Le: compute([&](V a, V b, V) { return truth(hn::Le(a, b)); }); break;
      case Opcode::Where: compute([&](V a, V b, V c) { return hn::IfThenElse(hn::Eq(a, hn::Zero(tag)), c, b); }); break;
      case Opcode::Gather: {
        ++next;
        const Vector lanes[] = {hn::Set(tag, *at(next->result_and_opcode)), hn::Set(tag, *at(next->a)),
                                hn::Set(tag, *at(next->b)), hn::Set(tag, *at(next->c))};
        for (int i = 0; i < kMachineLanes; i += kWidth) {
          Vector joined = lanes[i + kWidth - 1];
          for (int lane = kWidth - 1; lane > 0; --lane)
            joined = hn::IfThenElse(hn::FirstN(tag, lane), lanes[i + lane - 1], joined);
          hn::StoreU(joined, tag, result + i);
        }
        break;
      }
      case Opcode::Call: {
        const MachineFunction& function = functions[next->c];
        const void* const operands[] = {at(next->a), at(next->b)};
        function.kernel(function.is_single ? 1 : kMachineLanes, result, operands, function.parameter);
        for (int i = 0; function.is_single && i < kMachineLanes; i += kWidth)
          hn::StoreU(hn::Set(tag, *result), tag, result + i);
        break;
      }
      case Opcode::Stop: return next + 1;
      default: __builtin_unreachable();
    }
  }
}

}  // namespace

void add_machine(Table& table) {
  table.of[kFloat32].run_machine = run_machine<float>;
  table.of[kFloat64].run_machine = run_machine<double>;
}

}  // namespace backtape::kernels::BACKTAPE_ISA
