#pragma once

// The kinds of primitive. Each says what a primitive must give, and makes reverse and forward mode from that.
//
// For vmap, a primitive gives `batched(size)`: itself for inputs that all have the examples on a new first axis. Or it
// gives `batch(step)`, in ops. Otherwise its kind's rule serves.

#include <backtape/autograd/primitive.h>

namespace backtape::detail {

/// Shows a rule the tensors of a call in forward mode.
template <class Interface = Call>
class ForwardCall : public Interface {
 public:
  explicit ForwardCall(const ForwardStep& step) : step_(step) {}

  std::size_t input_count() const override { return step_.inputs.size(); }
  std::size_t result_count() const override { return step_.op.result_count(step_.values.size()); }
  Tensor input(std::size_t index) const override { return step_.inputs[index]; }
  const Shape& input_shape(std::size_t index) const override { return step_.inputs[index].shape(); }
  Tensor value(std::size_t index) const override { return step_.values[index]; }

 protected:
  const ForwardStep& step_;
};

/// The sum of `term(input, its tangent)` over the inputs that have tangents, in the result's shape and type.
Values sum_of_terms(const ForwardStep& step, const std::function<Tensor(std::size_t, const Tensor&)>& term);
Values linear_tangents(const ForwardStep& step, Reads constants);
Values bilinear_tangents(const ForwardStep& step);
Values transposed_backward(const ForwardStep& step);
void differentiate_composition(const Primitive& op, ReverseStep& step);
/// Puts a fused op's backward kernels into the program that is being traced.
void trace_backward_kernels(const Primitive& op, std::size_t value_count, ReverseStep& step);

Tensor moved_axis(const Tensor& x, int64_t from, int64_t to);
/// An example's axes as those of a batch.
inline Shape after_batch(Shape axes) {
  for (int64_t& axis : axes) ++axis;
  return axes;
}
Values batch_by_broadcasting(const BatchStep& step);
Values batch_by_looping(const BatchStep& step);
/// For a primitive whose inputs and values all have a batch on their first axis.
Values batch_by_folding(const BatchStep& step);
/// For a primitive that takes any leading axes as it is.
Values batch_unchanged(const BatchStep& step);
/// Dispatches `op` with every input mapped.
Values batch_as(const Primitive& op, const BatchStep& step);

/// Whether nothing but a trace will see what a rule computes.
bool is_final_once_compiled();

namespace kinds {

/// Gives `partial(input, g, call)`: g times the result's slope by that input. The inputs broadcast, and
/// `run` calls kernels, not ops.
struct Elementwise : Kind {
  static constexpr Category kCategory = Category::Elementwise;
  using Kind::Kind;
  static void backward(const auto& op, const Primitive& /*self*/, ReverseStep& step) {
    for (std::size_t i = 0, count = step.input_count(); i < count; ++i) {
      if (step.needs(i)) step.give(i, op.partial(i, step.grad(), step));
    }
  }
  static Values tangents(const auto& op, const ForwardStep& step) {
    const auto term = [&](std::size_t i, const Tensor& tangent) { return op.partial(i, tangent, ForwardCall(step)); };
    return sum_of_terms(step, std::cref(term));
  }
  static Values batch(const BatchStep& step) { return batch_by_broadcasting(step); }
};

/// Has `axes`, and gives `partial(g, call)`: each element's slope times g, which broadcasts to the input.
struct Reduction : Kind {
  static constexpr Category kCategory = Category::Reduction;
  using Kind::Kind;
  static void backward(const auto& op, const Primitive& /*self*/, ReverseStep& step) {
    step.give(0, op.partial(step.grad().reshape(op.axes.kept(step.input_shape(0))), step));
  }
  static Values tangents(const auto& op, const ForwardStep& step) {
    return {op.axes.sum(op.partial(step.tangents[0], ForwardCall(step)))};
  }
};

/// Gives `transpose(step)`, and is its own tangent. It is linear in all inputs but those that the transpose reads.
struct Linear : Kind {
  static constexpr Category kCategory = Category::Linear;
  using Kind::Kind;
  static void backward(const auto& op, const Primitive& /*self*/, ReverseStep& step) { op.transpose(step); }
  static Values tangents(const auto& op, const ForwardStep& step) { return linear_tangents(step, op.kind.reads[0]); }
  static Values batch(const BatchStep& step) { return batch_by_looping(step); }
};

/// A linear op that only moves elements, or fills in zeros.
struct Rearrangement : Linear {
  static constexpr Category kCategory = Category::Rearrangement;
  using Linear::Linear;
};

/// Linear in each of two factors, plus an optional third input. Gives `transpose(step)`.
struct Bilinear : Linear {
  static constexpr Category kCategory = Category::Bilinear;
  constexpr Bilinear(const char* op_name) : Linear(op_name, kSecond, kFirst) {}
  static Values tangents(const auto& /*op*/, const ForwardStep& step) { return bilinear_tangents(step); }
};

/// Gives `backward(step)`, in ops. Forward mode transposes that, unless it gives `tangents(step)` too.
struct Other : Kind {
  static constexpr Category kCategory = Category::Other;
  using Kind::Kind;
  static void backward(const auto& op, const Primitive& /*self*/, ReverseStep& step) { op.backward(step); }
  static Values tangents(const auto& op, const ForwardStep& step) {
    if constexpr (requires { op.tangents(step); }) return op.tangents(step);
    return transposed_backward(step);
  }
  static Values batch(const BatchStep& step) { return batch_by_looping(step); }
};

/// Gives `backward(step)`, in kernels, `kValueCount` for its result and residuals, and `composed(inputs...)`: the same
/// result from other ops. Forward mode and higher derivatives see only that.
struct Fused : Other {
  static constexpr Category kCategory = Category::Fused;
  constexpr Fused(const char* op_name) : Other(op_name, kInputs | kResiduals) {}
  static void backward(const auto& op, const Primitive& self, ReverseStep& step) {
    if (is_final()) return op.backward(step);
    if constexpr (requires { op.kValueCount; }) {
      if (is_final_once_compiled()) return trace_backward_kernels(self, op.kValueCount, step);
    }
    differentiate_composition(self, step);
  }
  static Values batch(const BatchStep& /*step*/) { return {}; }
};

/// Has no derivative and no rule, and is never on the tape. It may return an input.
struct Constant : Kind {
  static constexpr Category kCategory = Category::Constant;
  using Kind::Kind;
  static void backward(const auto& /*op*/, const Primitive& /*self*/, ReverseStep& /*step*/) {}
  static Values tangents(const auto& /*op*/, const ForwardStep& /*step*/) { return {}; }
  static Values batch(const BatchStep& step) { return batch_by_looping(step); }
};

/// A constant that draws random numbers or may throw. It must run on every call, even if its result is not used.
struct Effect : Constant {
  static constexpr Category kCategory = Category::Effect;
  using Constant::Constant;
};

}  // namespace kinds
}  // namespace backtape::detail
