#pragma once

// An op is a value. A primitive is a struct of an op's attributes, with `run` for its kernel, and a `kind`
// (kinds.h) that makes every derivative from the one rule that the struct gives. `dispatch` runs it.

#include <backtape/autograd/cpu/strided.h>
#include <backtape/autograd/custom_op.h>

namespace backtape {
class Generator;
}

namespace backtape::detail {

using Inputs = std::span<const Tensor* const>;

/// What `run` gives: the results, then any residuals, which are by-products that only the rules read.
using Values = pool::Vector<Tensor>;

pool::Vector<const Tensor*> addresses_of(std::span<const Tensor> tensors);

/// The inputs and values that a rule reads, a bit for each. The tape saves these, and no others.
using Reads = std::uint16_t;
inline constexpr std::size_t kFirstValueBit = 8;
inline constexpr Reads kFirst = 1;
inline constexpr Reads kSecond = 2;
inline constexpr Reads kInputs = 0xFF;
inline constexpr Reads kResult = 0x100;
inline constexpr Reads kResiduals = 0xFE00;

/// The kinds, for code that holds any primitive.
enum class Category : std::uint8_t {
  Elementwise,
  Reduction,
  Linear,
  Rearrangement,
  Bilinear,
  Other,
  Fused,
  Constant,
  Effect
};

/// The base of the kinds: a primitive's name, and what the rule for each of its inputs reads.
struct Kind {
  constexpr Kind(const char* op_name, Reads all = 0) : name(op_name), reads{all, all, all} {}
  constexpr Kind(const char* op_name, Reads first, Reads second) : name(op_name), reads{first, second, 0} {}

  const char* name;
  Reads reads[3];  // the last serves all further inputs
};

/// One application of a primitive, as its rule sees it. A tensor that the rule did not ask to read may come with its
/// history alone.
class Call {
 public:
  virtual std::size_t input_count() const = 0;
  virtual std::size_t result_count() const = 0;
  virtual Tensor input(std::size_t index) const = 0;
  /// Of an input whose derivative is needed.
  virtual const Shape& input_shape(std::size_t index) const = 0;
  /// A result or a residual.
  virtual Tensor value(std::size_t index) const = 0;

 protected:
  ~Call() = default;
};

struct Part;
struct Region;

/// A call in reverse mode.
class ReverseStep : public BackwardStep, public Call {
 public:
  /// Whether a result has a gradient, for which `grad` would otherwise make zeros.
  virtual bool has_grad(std::size_t /*result*/) const { return true; }
  /// As `give`, for a gradient that is 0 outside a region.
  virtual void give_part(std::size_t input, const Part& part) = 0;

 protected:
  ~ReverseStep() = default;
};

class Primitive;

/// A call in forward mode, which has just run.
struct ForwardStep {
  const Primitive& op;
  std::span<const Tensor> inputs;
  std::span<const Tensor> tangents;  // undefined for an input that has none
  std::span<const Tensor> values;
};

/// A call under vmap, which has yet to run. The rule gives values that have the examples on their first axis.
struct BatchStep {
  const Primitive& op;
  int64_t size;
  std::span<const Tensor> inputs;
  std::span<const std::uint8_t> is_mapped;  // whether an input has that axis

  int64_t example_rank(std::size_t input) const { return inputs[input].dim() - is_mapped[input]; }
  /// An input with that axis, along which an unmapped one repeats.
  Tensor mapped(std::size_t input) const;
  /// An input that broadcasts against mapped examples of the given rank.
  Tensor aligned(std::size_t input, int64_t rank) const;
  /// An input with the examples joined along one of their axes, and a result with them parted again.
  Tensor folded(std::size_t input, int64_t axis) const;
  Tensor unfolded(const Tensor& result, int64_t axis) const;
};

/// How an element-wise primitive computes: as a kernel, and as an instruction of the register machine.
struct Formula {
  kernels::Map map;
  kernels::Opcode opcode = kernels::Opcode::Call;
};

/// A compiled function keeps tensors of up to this many elements in registers.
inline constexpr int64_t kMostUnrolled = 64;

/// A sum or a mean, over the axes that have a bit set.
struct Summation {
  unsigned axes;
  bool averages;
};

/// A primitive's attributes as a list of numbers, to compare and to print.
using Attributes = pool::Vector<double>;

/// Any primitive, as the tape's entries, the transforms and programs hold it.
class Primitive {
 public:
  virtual ~Primitive() = default;

  virtual const Kind& kind() const = 0;
  virtual Category category() const = 0;
  /// The leading values that are no residuals.
  virtual std::size_t result_count(std::size_t values) const = 0;
  /// The kernel alone, on plain tensors.
  virtual Values run(Inputs inputs) const = 0;
  virtual Values dispatch(Inputs inputs) const = 0;
  /// Puts a call on the tape, if an input needs that.
  virtual void record(Inputs inputs, std::span<Tensor> values) const = 0;

  virtual void backward(ReverseStep& step) const = 0;
  /// One for each result, which may be undefined, or none for a constant.
  virtual Values tangents(const ForwardStep& step) const = 0;
  /// None if a fused op leaves it to its composition.
  virtual Values batch(const BatchStep& step) const = 0;
  /// A fused op's results, from other ops.
  virtual Values composed(Inputs inputs) const = 0;
  /// For a view: finds where a box of its result lies in its input, or returns false if that is no box.
  virtual bool locate(Region& box, const Shape& input) const = 0;
  /// For a random draw.
  virtual Generator* generator() const = 0;

  /// A copy for a program to keep, which overwrites no input that anything else holds.
  virtual std::shared_ptr<const Primitive> copy() const = 0;
  /// Returns false for a primitive that holds more than numbers, and so equals no other.
  virtual bool append_attributes(Attributes& list) const = 0;
  /// For the type of the last input.
  virtual std::optional<Formula> formula(DType type) const = 0;
  virtual std::optional<Summation> summation() const = 0;
};

/// Whether nothing will differentiate or transform what a rule computes, so that it may call kernels.
inline bool is_final() { return !is_grad_enabled() && !is_transforming(); }

/// Whether an op on x may have its rule run, and so should make its residuals.
inline bool is_differentiated(const Tensor& x) { return (is_grad_enabled() && x.requires_grad()) || is_transforming(); }

}  // namespace backtape::detail
