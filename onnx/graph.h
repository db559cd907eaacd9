#pragma once

// An ONNX graph as it is built, and the arithmetic that adds nodes to it.

#include <backtape/autograd/tensor.h>

#include <map>
#include <variant>

namespace backtape::onnx {

class Graph;
using Ints = std::vector<int64_t>;

/// An edge of the graph. One without a graph is an optional input that is left out.
struct Value {
  bool defined() const { return graph != nullptr; }

  Graph* graph = nullptr;
  std::string name;
  DType type = kFloat32;
};
using Values = std::vector<Value>;

using Attributes = std::map<std::string, std::variant<int64_t, double, std::string, Ints>>;

/// An axis has a size or a name. The empty name says nothing.
using Dimension = std::variant<int64_t, std::string>;

class Graph {
 public:
  /// The reserved names are kept for the inputs and outputs.
  explicit Graph(const std::vector<std::string>& reserved);
  Graph(const Graph&) = delete;
  ~Graph();

  Value input(const std::string& name, DType type, const std::vector<Dimension>& shape);
  void output(const std::string& name, const Value& value, const std::vector<Dimension>& shape);
  Value constant(const Tensor& values, const std::string& name = "");
  /// A node, with a result for each type. One that is there already is not added again.
  Values add(const char* op, const Values& inputs, const Attributes& attributes, const std::vector<DType>& types);
  /// The state after each step of `state = body(state, slices)`, along an axis of the inputs.
  Value scan(const Value& start, const Values& inputs, int64_t axis,
             const std::function<Value(const Value& state, const Values& slices)>& body);

  /// The file's bytes, without what no output needs, once ONNX's checker has passed them.
  std::string finish(const std::map<std::string, std::string>& metadata);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

/// An input of a node. A number takes the type of the node's first value that is not bool.
using Term = std::variant<Value, double, Ints>;

/// The result has that type too, unless it is told another.
Value node(const char* op, const std::vector<Term>& inputs, const Attributes& attributes = {},
           std::optional<DType> type = {});

Value cast(const Value& x, DType type);
/// Runtimes do little arithmetic on bools and bytes.
inline Value widened(const Value& x) { return x.type < kInt64 ? cast(x, kInt64) : x; }

inline Value operator+(const Term& a, const Term& b) { return node("Add", {a, b}); }
inline Value operator-(const Term& a, const Term& b) { return node("Sub", {a, b}); }
inline Value operator*(const Term& a, const Term& b) { return node("Mul", {a, b}); }
inline Value operator/(const Term& a, const Term& b) { return node("Div", {a, b}); }
inline Value operator-(const Value& x) { return node("Neg", {x}); }
inline Value is_equal(const Term& a, const Term& b) { return node("Equal", {a, b}, {}, kBool); }
inline Value is_less(const Term& a, const Term& b) { return node("Less", {a, b}, {}, kBool); }
inline Value choose(const Value& condition, const Term& a, const Term& b) { return node("Where", {condition, a, b}); }

inline Value unsqueezed(const Value& x, const Ints& axes) { return axes.empty() ? x : node("Unsqueeze", {x, axes}); }
inline Value flattened(const Value& x) { return node("Reshape", {x, Ints{-1}}); }
/// The size of an axis, as a number without axes.
Value size_of(const Value& x, int64_t axis);
inline Value range(const Value& count) { return node("Range", {0.0, count, 1.0}); }
/// The numbers from `first` up to `last`.
Ints axes_from(int64_t first, int64_t last);

}  // namespace backtape::onnx
