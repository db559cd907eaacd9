#pragma once

// An op is a value. A primitive is a struct of an op's attributes, with `run` for its kernel, and a `kind`
// (kinds.h) that makes every derivative from the one rule that the struct gives. `dispatch` runs it.

#include <backtape/autograd/custom_op.h>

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

/// Any primitive, as the tape's entries and the transforms hold it.
class Primitive {
 public:
  virtual ~Primitive() = default;

  /// The leading values that are no residuals.
  virtual std::size_t result_count(std::size_t values) const = 0;
  virtual Values dispatch(Inputs inputs) const = 0;
  /// Puts a call on the tape, if an input needs that.
  virtual void record(Inputs inputs, std::span<Tensor> values) const = 0;

  virtual void backward(ReverseStep& step) const = 0;
  /// One for each result, or none for a constant.
  virtual Values tangents(const ForwardStep& step) const = 0;
  /// A fused op's result, from other ops. Undefined for any other kind.
  virtual Tensor composed(Inputs inputs) const = 0;
  /// For a view: finds where a box of its result lies in its input, or returns false if that is no box.
  virtual bool locate(Region& box, const Shape& input) const = 0;
};

/// Whether nothing will differentiate or transform what a rule computes, so that it may call kernels.
inline bool is_final() { return !is_grad_enabled() && !is_transforming(); }

/// Whether an op on x may have its rule run, and so should make its residuals.
inline bool is_differentiated(const Tensor& x) { return (is_grad_enabled() && x.requires_grad()) || is_transforming(); }

}  // namespace backtape::detail
