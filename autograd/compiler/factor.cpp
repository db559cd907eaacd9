// A linear layer's gradient for one example is an outer product a bᵀ. Its squared length is |a|² |b|², and a weighted
// sum of many is one matrix product, so neither needs the gradients themselves. This finds such sums. It takes only
// float32 ones, and computes them in float64, where no other order of the factors can overflow or vanish.

#include <backtape/autograd/compiler/trace.h>
#include <backtape/autograd/ops.h>

#include <algorithm>
#include <unordered_map>

namespace backtape::detail {
namespace {

constexpr int64_t kLeastElements = int64_t{1} << 15;
/// A factor has at most this share of the elements.
constexpr int64_t kSmallerBy = 8;
constexpr size_t kMostFactors = 6;  // 10³⁸ to this power fits float64

/// A value as a product over `domain`, which is its own shape or one with finer axes.
struct Product {
  struct Factor {
    ValueId value;
    Shape shape;  // of the domain's rank
  };
  Shape domain;
  std::vector<Factor> factors;
};

/// For each axis of the domain, the axis of `shape` that it is a part of.
std::optional<Shape> owners_in(const Shape& shape, const Shape& domain) {
  Shape owners;
  int64_t owner = 0;
  int64_t taken = 1;
  for (const int64_t size : domain) {
    while (size > 1 && taken == shape[owner]) ++owner, taken = 1;
    taken *= size;
    if (shape[owner] % taken != 0) return std::nullopt;
    owners.push_back(owner);
  }
  return owners;
}

/// The sum of a b over the flagged axes, which it keeps.
Tensor contracted(Tensor a, Tensor b, unsigned summed) {
  Shape groups[4];  // in both, in a alone, in b alone, summed in both
  for (int64_t axis = 0; axis < a.dim(); ++axis) {
    const bool is_summed = (summed >> axis & 1) != 0;
    if (is_summed && a.size(axis) != b.size(axis)) a = sum(a, axis, true), b = sum(b, axis, true);
    groups[a.size(axis) != b.size(axis) ? (a.size(axis) > 1 ? 1 : 2) : is_summed ? 3 : 0].push_back(axis);
  }
  const auto joined = [&](std::initializer_list<int> order) {
    Shape axes;
    for (const int group : order) std::ranges::for_each(groups[group], [&](int64_t axis) { axes.push_back(axis); });
    return axes;
  };
  const auto count = [&](const Tensor& x, int group) {
    int64_t elements = 1;
    for (const int64_t axis : groups[group]) elements *= x.size(axis);
    return elements;
  };
  const Tensor product = matmul(a.permute(joined({0, 1, 3, 2})).reshape({count(a, 0), count(a, 1), count(a, 3)}),
                                b.permute(joined({0, 3, 2, 1})).reshape({count(b, 0), count(b, 3), count(b, 2)}));
  const Shape order = joined({0, 1, 2, 3});
  Shape sizes;
  Shape inverse = order;
  for (const int64_t axis : order) {
    inverse[axis] = sizes.size();
    sizes.push_back((summed >> axis & 1) != 0 ? 1 : std::max(a.size(axis), b.size(axis)));
  }
  return product.reshape(sizes).permute(inverse);
}

class Factorizer {
 public:
  explicit Factorizer(Program& program) : program_(program) {}

  void visit(const Step& step) {
    if (step.value_count == 1 && program_.type_of(step.first_value).dtype == kFloat32 && replace_sum(step)) return;
    program_.steps.push_back(step);
    if (step.value_count != 1 || !is_large(program_.type_of(step.first_value))) return;
    if (std::optional<Product> product = product_from(step); product && product->factors.size() <= kMostFactors) {
      products_[step.first_value] = *std::move(product);
    }
  }

  static bool is_large(const ValueType& type) { return type.dtype == kFloat32 && type.numel >= kLeastElements; }

 private:
  bool is_op(const Step& step, Category category, std::string_view name) const {
    const Operation& operation = program_.operation_of(step);
    return operation.category == category && operation.primitive->kind().name == name;
  }

  /// Multiplies by a value of the given shape, which broadcasts to `shape`. Returns false unless that stays a product.
  bool multiply(Product& product, const Shape& shape, ValueId value, const Shape& own) const {
    if (const auto other = products_.find(value); other != products_.end() && own == shape) {
      product.factors.insert(product.factors.end(), other->second.factors.begin(), other->second.factors.end());
      return other->second.domain == product.domain;
    }
    const std::optional<Shape> owners = owners_in(shape, product.domain);
    if (!owners || kSmallerBy * own.numel() > shape.numel()) return false;
    Shape in_domain = product.domain;
    for (int64_t axis = 0; axis < in_domain.size(); ++axis) {
      const int64_t from_end = (*owners)[axis] - shape.size();
      if (-from_end > own.size() || own[from_end] == 1) in_domain[axis] = 1;
    }
    product.factors.push_back({value, in_domain});
    return true;
  }

  std::optional<Product> product_from(const Step& step) const {
    const auto operands = program_.operands_of(step);
    const Shape& shape = program_.type_of(step.first_value).shape;
    Product product{shape, {}};
    for (const ValueId operand : operands) {
      const auto known = products_.find(operand);
      if (known == products_.end()) continue;
      if (is_op(step, Category::Rearrangement, "reshape")) return known->second;
      if (program_.type_of(operand).shape == shape) product.domain = known->second.domain;
    }
    const std::optional<Formula> formula = program_.formula_of(step);
    if (!formula || (formula->opcode != kernels::Opcode::Mul && formula->opcode != kernels::Opcode::Square))
      return std::nullopt;
    for (const ValueId operand : {operands.front(), operands.back()}) {
      if (!multiply(product, shape, operand, program_.type_of(operand).shape)) return std::nullopt;
    }
    return product;
  }

  /// A row times a matrix is a weighted sum too.
  bool replace_sum(const Step& step) {
    const auto operands = program_.operands_of(step);
    const auto known = products_.find(operands.back());
    if (known == products_.end()) return false;
    Product product = known->second;
    const Shape shape = program_.type_of(operands.back()).shape;
    std::optional<Summation> summation = program_.operation_of(step).primitive->summation();
    if (is_op(step, Category::Bilinear, "matmul") && shape.size() == 2 &&
        program_.type_of(operands[0]).numel == shape[0] && multiply(product, shape, operands[0], {shape[0], 1})) {
      summation = {1, false};
    }
    const std::optional<Shape> owners = owners_in(shape, product.domain);
    if (!summation || !owners) return false;
    unsigned summed = 0;
    for (int64_t axis = 0; axis < owners->size(); ++axis) summed |= (summation->axes >> (*owners)[axis] & 1) << axis;

    // Each factor joins the first of two sides that stays small with it.
    std::array<Shape, 2> side_shapes;
    std::vector<size_t> sides;
    for (const Product::Factor& factor : product.factors) {
      const auto growth = [&](const Shape& side) { return broadcast_shapes(side, factor.shape).numel(); };
      const size_t side = side_shapes[1].empty() || growth(side_shapes[0]) <= growth(side_shapes[1])
                              ? static_cast<size_t>(kSmallerBy * growth(side_shapes[0]) > shape.numel())
                              : 1;
      if (kSmallerBy * growth(side_shapes[side]) > shape.numel()) return false;
      side_shapes[side] = broadcast_shapes(side_shapes[side], factor.shape);
      sides.push_back(side);
    }
    const ValueType result = program_.type_of(step.first_value);
    splice(step, product, [&](const Tensors& factors) {
      std::array<Tensor, 2> both;
      for (size_t i = 0; i < factors.size(); ++i) {
        const Tensor factor = factors[i].reshape(product.factors[i].shape).to(kFloat64);
        both[sides[i]] = both[sides[i]].defined() ? both[sides[i]] * factor : factor;
      }
      const Tensor total = contracted(both[0], both[1], summed);
      return Tensors{
          (summation->averages ? total / (shape.numel() / result.numel) : total).to(kFloat32).reshape(result.shape)};
    });
    return true;
  }

  /// Puts the steps of a function of the factors in the place of one step.
  void splice(const Step& replaced, const Product& product, const ListFunction& function) {
    Tensors samples;
    for (const Product::Factor& factor : product.factors)
      samples.push_back(zeros(program_.type_of(factor.value).shape));
    const Program part = trace(function, samples, replaced.where).program;
    std::vector<ValueId> ids(part.values.size(), kNoValue);
    for (size_t i = 0; i < samples.size(); ++i) ids[part.inputs[i]] = product.factors[i].value;
    ids[part.outputs[0].value] = replaced.first_value;
    const auto append = [](auto& list, const auto& more) {
      list.insert(list.end(), more.begin(), more.end());
      return static_cast<std::uint32_t>(list.size() - more.size());
    };
    const std::uint32_t first_type = append(program_.types, part.types);
    const std::uint32_t first_constant = append(program_.constants, part.constants);
    const std::uint32_t first_operation = append(program_.operations, part.operations);
    for (size_t i = 0; i < ids.size(); ++i) {
      if (ids[i] != kNoValue) continue;
      const auto [type, constant] = part.values[i];
      ids[i] = static_cast<ValueId>(program_.values.size());
      program_.values.push_back({first_type + type, constant == Program::kNone ? constant : first_constant + constant});
    }
    for (Step step : part.steps) {
      const auto operands = part.operands_of(step);
      step.first_operand = static_cast<std::uint32_t>(program_.operands.size());
      for (const ValueId operand : operands) program_.operands.push_back(ids[operand]);
      step.operation += first_operation;
      step.first_value = ids[step.first_value];
      program_.steps.push_back(step);
    }
  }

  Program& program_;
  std::unordered_map<ValueId, Product> products_;
};

}  // namespace

void factor_sums(Program& program) {
  if (std::ranges::none_of(program.types, Factorizer::is_large)) return;
  Factorizer factorizer(program);
  program.rewrite_steps([&](const Step& step) { factorizer.visit(step); });
}

}  // namespace backtape::detail
