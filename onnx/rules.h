#pragma once

// A rule says what a primitive is in ONNX. It reads the primitive's attributes in the order of its `attributes()`.

#include <backtape/autograd/primitive.h>
#include <backtape/onnx/sizes.h>

namespace backtape::onnx {

struct Call;

/// A value of the traced function.
struct Operand : Value {
  int64_t rank() const { return std::ssize(shape); }
  /// The call that gave it, if that was of this primitive.
  const Call* made_by(std::string_view primitive) const;

  SampledShape shape;
  const Call* source = nullptr;
};

/// One step, in all the probes.
struct Call {
  /// An input, for arithmetic.
  Value operator[](std::size_t input) const { return widened(inputs[input]); }

  // The next attribute. All but the first two throw if it follows a free axis.
  const Samples& samples() { return attributes[read++]; }
  SampledShape sampled_list();
  double real() { return fixed(samples()); }
  int64_t integer() { return static_cast<int64_t>(real()); }
  bool flag() { return real() != 0; }
  Ints list();

  std::string_view primitive;
  Sizes& sizes;
  std::vector<Operand> inputs{};
  std::vector<Samples> attributes{};
  SampledShape shape{};  // of the first result
  DType type{};
  Values results{};  // and any further values that the rule gave
  std::size_t read = 0;
};

/// What a rule gives. Each result is then converted to the step's type.
struct Results : Values {
  Results(const Value& only) : Values{only} {}
  Results(Values all) : Values(std::move(all)) {}
};

using Rule = std::function<Results(Call&)>;
using Rules = std::map<std::string_view, Rule>;

Rules elementwise_rules();
Rules reduction_rules();
Rules view_rules();
Rules index_rules();
Rules layer_rules();
Rules recurrent_rules();

/// Null if the primitive has no counterpart.
const Rule* rule_for(std::string_view primitive);
/// Whether a fused op stays whole.
bool has_own_op(const detail::Primitive& op);
[[noreturn]] void refuse(std::string_view what = "it");

// What several files of rules share.
Value log_add_exp(const Value& a, const Value& b);
Value reduced(const char* op, const Value& x, const Ints& axes, bool keepdim);
/// An LSTM's states of one kind, or the last of its cell states, if that is what the split or the slice asks for.
std::optional<Values> lstm_states(const Call& split);
std::optional<Value> last_lstm_cell(const Operand& sequence);

}  // namespace backtape::onnx
