#include <backtape/onnx/rules.h>

#include <cmath>

namespace backtape::onnx {
namespace {

using X = const Value&;

Rule same_as(const char* op) {
  return [op](Call& call) {
    return node(op, call.inputs.size() == 1 ? std::vector<Term>{call[0]} : std::vector<Term>{call[0], call[1]});
  };
}
Rule unary(Value (*formula)(X x)) {
  return [formula](Call& call) { return formula(call[0]); };
}
Rule tunable(Value (*formula)(X x, double p)) {
  return [formula](Call& call) { return formula(call[0], call.real()); };
}
Rule binary(Value (*formula)(X a, X b)) {
  return [formula](Call& call) { return formula(call[0], call[1]); };
}
/// The primitives of `>` and `>=` have their operands swapped already.
Rule comparison(const char* op) {
  return [op](Call& call) { return node(op, {call[0], call[1]}, {}, kBool); };
}
Rule logical(const char* op) {
  return [op](Call& call) { return node(op, {call.inputs[0], call.inputs[1]}); };
}

Value rounded(const char* op, X x) { return is_floating(x.type) ? node(op, {x}) : x; }
Value differs(const Term& a, const Term& b) { return node("Not", {is_equal(a, b)}); }

/// Near 0, the quotient undoes the rounding of 1 + x.
Value log_of_1_plus(X x) {
  const Value sum = x + 1.0;
  const Value rough = node("Log", {sum});
  return choose(is_equal(sum, 1.0), x, choose(is_less(x, 1.0), rough * (x / (sum - 1.0)), rough));
}

/// Runtimes take the `fmod` of integers in floating point.
Value truncated_remainder(X a, X b) { return is_floating(a.type) ? node("Mod", {a, b}, {{"fmod", 1}}) : a - a / b * b; }

Value floored_remainder(X a, X b) {
  if (!is_floating(a.type)) return node("Mod", {a, b});
  const Value rest = truncated_remainder(a, b);
  return choose(is_less(node("Sign", {rest}) * b, 0.0), rest + b, rest);
}

Value angle_of(X y, X x) {
  // The reciprocal shows the sign of a zero.
  const auto is_negative = [](X value) { return is_less(value + 1.0 / value, 0.0); };
  const Value is_diagonal = node("And", {is_equal(node("Abs", {x}), INFINITY), is_equal(node("Abs", {y}), INFINITY)});
  const Value slope = choose(is_diagonal, node("Sign", {y}) * node("Sign", {x}), y / x);
  const Value angle = node("Atan", {choose(node("And", {is_equal(x, 0.0), is_equal(y, 0.0)}), 0.0, slope)});
  return choose(is_negative(x), choose(is_negative(y), angle - M_PI, angle + M_PI), angle);
}

}  // namespace

Value log_add_exp(const Value& a, const Value& b) {
  const Value gap = choose(is_equal(a, b), 0.0, node("Abs", {a - b}));  // equal infinities too
  return node("Max", {a, b}) + log_of_1_plus(node("Exp", {-gap}));
}

Rules elementwise_rules() {
  // clang-format off
  return {
    {"neg", same_as("Neg")},   {"abs", same_as("Abs")},     {"sign", same_as("Sign")},   {"reciprocal", same_as("Reciprocal")},
    {"exp", same_as("Exp")},   {"log", same_as("Log")},     {"sqrt", same_as("Sqrt")},   {"erf", same_as("Erf")},
    {"sin", same_as("Sin")},   {"asin", same_as("Asin")},   {"sinh", same_as("Sinh")},   {"asinh", same_as("Asinh")},
    {"cos", same_as("Cos")},   {"acos", same_as("Acos")},   {"cosh", same_as("Cosh")},   {"acosh", same_as("Acosh")},
    {"tan", same_as("Tan")},   {"atan", same_as("Atan")},   {"tanh", same_as("Tanh")},   {"atanh", same_as("Atanh")},
    {"add", same_as("Add")},   {"sub", same_as("Sub")},     {"mul", same_as("Mul")},     {"div", same_as("Div")},
    {"pow", same_as("Pow")},   {"exponential", same_as("Pow")}, {"minimum", same_as("Min")}, {"maximum", same_as("Max")},
    {"sigmoid", same_as("Sigmoid")}, {"softplus", same_as("Softplus")}, {"hardswish", same_as("HardSwish")},

    {"floor",      unary([](X x) { return rounded("Floor", x); })},
    {"ceil",       unary([](X x) { return rounded("Ceil", x); })},
    {"round",      unary([](X x) { return rounded("Round", x); })},
    {"trunc",      unary([](X x) { return node("Sign", {x}) * rounded("Floor", node("Abs", {x})); })},
    {"square",     unary([](X x) { return x * x; })},
    {"rsqrt",      unary([](X x) { return node("Reciprocal", {node("Sqrt", {x})}); })},
    {"expm1",      unary([](X x) { return node("Tanh", {x * 0.5}) * (node("Exp", {x}) + 1.0); })},
    {"exp2",       unary([](X x) { return node("Pow", {2.0, x}); })},
    {"log1p",      unary(log_of_1_plus)},
    {"log2",       unary([](X x) { return node("Log", {x}) / M_LN2; })},
    {"log10",      unary([](X x) { return node("Log", {x}) / M_LN10; })},
    {"erfc",       unary([](X x) { return 1.0 - node("Erf", {x}); })},
    {"relu",       unary([](X x) { return is_floating(x.type) ? node("Relu", {x}) : node("Max", {x, 0.0}); })},
    {"relu6",      unary([](X x) { return node("Clip", {x, 0.0, 6.0}); })},
    {"silu",       unary([](X x) { return x * node("Sigmoid", {x}); })},
    {"mish",       unary([](X x) { return x * node("Tanh", {node("Softplus", {x})}); })},
    {"logsigmoid", unary([](X x) { return -node("Softplus", {-x}); })},
    // Runtimes know these two by the order of their steps.
    {"gelu",       unary([](X x) { return x * (node("Erf", {x / M_SQRT2}) + 1.0) * 0.5; })},
    {"gelu_tanh",  unary([](X x) { return x * 0.5 * (node("Tanh", {(x + node("Pow", {x, 3.0}) * 0.044715) * (M_2_SQRTPI / M_SQRT2)}) + 1.0); })},

    {"leaky_relu", tunable([](X x, double p) { return node("LeakyRelu", {x}, {{"alpha", p}}); })},
    {"elu",        tunable([](X x, double p) { return node("Elu", {x}, {{"alpha", p}}); })},
    {"huber",      tunable([](X x, double p) { return choose(is_less(p, node("Abs", {x})), (node("Abs", {x}) - p / 2) * p, x * x * 0.5); })},

    {"fmod", binary(truncated_remainder)}, {"remainder", binary(floored_remainder)},
    {"atan2", binary(angle_of)},           {"logaddexp", binary(log_add_exp)},

    {"eq", comparison("Equal")}, {"lt", comparison("Less")}, {"le", comparison("LessOrEqual")},
    {"gt", comparison("Less")},  {"ge", comparison("LessOrEqual")},
    {"logical_and", logical("And")}, {"logical_or", logical("Or")}, {"logical_xor", logical("Xor")},
    {"ne",          binary([](X a, X b) { return differs(a, b); })},
    {"isnan",       unary([](X x) { return differs(x, x); })},
    {"logical_not", [](Call& call) { return node("Not", {cast(call.inputs[0], kBool)}); }},
    {"where",       [](Call& call) { return choose(call.inputs[0], call[1], call[2]); }},
    {"to",          [](Call& call) { return Value(call.inputs[0]); }},
  };
  // clang-format on
}

}  // namespace backtape::onnx
