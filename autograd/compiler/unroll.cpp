#include <backtape/autograd/compiler/unroll.h>
#include <backtape/autograd/ops/factories.h>
#include <backtape/autograd/ops/raw.h>

namespace backtape::detail {
namespace {

using kernels::Opcode;
using std::uint32_t;

/// Elements are told apart by their numbers, which float32 holds exactly.
constexpr int64_t kMostNumbered = int64_t{1} << 20;
/// Beyond this many products, a kernel is quicker.
constexpr size_t kMostTerms = 512;

double number_at(const Tensor& x, int64_t element) {
  const int64_t offset = x.is_contiguous() ? element : offset_of(element, x.shape(), x.strides());
  return with_type(x.dtype(), [&]<class T>() { return static_cast<double>(data<T>(x)[offset]); });
}

}  // namespace

/// Finds an op's pattern by running it on unit vectors and on numbered elements, so no op needs a rule for this.
class Unroller::Prober {
 public:
  Prober(Unroller& unroller, Pattern& pattern)
      : unroller_(unroller),
        program_(unroller.program_),
        step_(*pattern.example),
        operands_(program_.operands_of(step_)),
        pattern_(pattern) {
    for (uint32_t i = 0; i < step_.value_count; ++i)
      terms_.resize(terms_.size() + program_.type_of(step_.first_value + i).numel);
  }

  void run() {
    const Category category = program_.operation_of(step_).category;
    category == Category::Rearrangement ? find_moves()
    : category == Category::Linear      ? find_weights()
                                        : find_products();
    if (!pattern_.is_too_long) add_rounds();
  }

 private:
  /// One source, or the product of two.
  struct Term {
    uint32_t left;
    uint32_t right = kNone;
  };

  const ValueType& type_of(size_t operand) const { return program_.type_of(operands_[operand]); }

  uint32_t add_source(const Pattern::Source& source) {
    pattern_.sources.push_back(source);
    return static_cast<uint32_t>(pattern_.sources.size() - 1);
  }

  Tensor numbered(size_t operand, int64_t first = 0) const {
    const ValueType& type = type_of(operand);
    Tensor& numbers = unroller_.numbers_;
    if (!numbers.defined() || numbers.numel() < first + type.numel)
      numbers = arange(1, 2 * (first + type.numel) + 1, 1, type.dtype);
    return alias(numbers, type.shape, contiguous_strides(type.shape), first);
  }

  Tensor unit(size_t operand, int64_t element) const {
    Tensor x = zeros(type_of(operand).shape, type_of(operand).dtype);
    Scalar(1).store(x.dtype(), data(x) + element * element_size(x.dtype()));
    return x;
  }

  /// Runs the op on `make(operand)` for each linear operand, and calls `visit(terms, number)` where a result is not 0.
  void probe(const auto& make, const auto& visit) {
    Values inputs(operands_.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (operands_[i] != kNoValue)
        inputs[i] = unroller_.is_linear_in(step_, i) ? make(i) : *program_.constant_of(operands_[i]);
    }
    const Values kept = inputs;  // or the op could overwrite them
    auto terms = terms_.begin();
    for (const Tensor& result : program_.operation_of(step_).primitive->dispatch(addresses_of(inputs))) {
      for (int64_t element = 0; element < result.numel(); ++element, ++terms) {
        if (const double number = number_at(result, element); number != 0) visit(*terms, number);
      }
    }
  }

  Tensor zero(size_t operand) const { return lazy_zeros(type_of(operand).shape, type_of(operand).dtype); }

  void find_moves() {
    std::vector<int64_t> firsts = {0};
    for (size_t i = 0; i < operands_.size(); ++i)
      firsts.push_back(firsts.back() + (unroller_.is_linear_in(step_, i) ? type_of(i).numel : 0));
    probe([&](size_t i) { return numbered(i, firsts[i]); },
          [&](std::vector<Term>& terms, double number) {
            const int64_t place = static_cast<int64_t>(number) - 1;
            const auto operand = static_cast<uint32_t>(std::ranges::upper_bound(firsts, place) - firsts.begin() - 1);
            terms.push_back({add_source({operand, place - firsts[operand], 0})});
          });
  }

  void find_weights() {
    for (uint32_t operand = 0; operand < operands_.size(); ++operand) {
      for (int64_t element = 0; unroller_.is_linear_in(step_, operand) && element < type_of(operand).numel; ++element) {
        probe([&](size_t i) { return i == operand ? unit(i, element) : zero(i); },
              [&](std::vector<Term>& terms, double weight) {
                terms.push_back(
                    {add_source({operand, element, 0}), weight == 1 ? kNone : add_source({kNone, 0, weight})});
              });
      }
    }
    pattern_.is_too_long = pattern_.sources.size() > 2 * kMostTerms;
  }

  /// An element of the first factor meets at most one of the second in each result.
  void find_products() {
    const auto source_at = [&](uint32_t operand, double number) {
      return add_source({operand, static_cast<int64_t>(number) - 1, 0});
    };
    for (int64_t element = 0; element < type_of(0).numel; ++element) {
      probe([&](size_t i) { return i == 0   ? unit(0, element)
                                   : i == 1 ? numbered(1)
                                            : zero(i); },
            [&](std::vector<Term>& terms, double number) {
              terms.push_back({add_source({0, element, 0}), source_at(1, number)});
            });
    }
    pattern_.is_too_long = pattern_.sources.size() > 2 * kMostTerms;
    probe([&](size_t i) { return i == 2 ? numbered(2) : zero(i); },
          [&](std::vector<Term>& terms, double number) { terms.push_back({source_at(2, number)}); });
  }

  /// Neighbours in a round belong to neighbouring results, so that they share an instruction.
  void add_rounds() {
    const uint32_t nothing = add_source({kNone, 0, 0});
    auto next = static_cast<uint32_t>(pattern_.sources.size());
    const auto add_round = [&](Opcode opcode, const auto& pair_at) {
      Pattern::Round round{opcode, {}, {}};
      const size_t most = std::ranges::max_element(terms_, {}, &std::vector<Term>::size)->size();
      for (size_t i = 0; i < most; ++i) {
        for (std::vector<Term>& terms : terms_) {
          const uint32_t right = i < terms.size() ? pair_at(terms, i) : kNone;
          if (right == kNone) continue;
          round.left.push_back(std::exchange(terms[i].left, next++));
          round.right.push_back(right);
        }
      }
      if (!round.left.empty()) pattern_.rounds.push_back(round);
      return !round.left.empty();
    };
    add_round(Opcode::Mul, [](const std::vector<Term>& terms, size_t i) { return terms[i].right; });
    // Many results fill the lanes, and each adds its terms in turn. A few add their halves.
    const bool are_many = terms_.size() >= kernels::kMachineLanes;
    const auto pairs_in = [&](const std::vector<Term>& terms) {
      return are_many ? std::min<size_t>(terms.size() / 2, 1) : terms.size() / 2;
    };
    const auto partner = [&](const std::vector<Term>& terms, size_t i) {
      return i < pairs_in(terms) ? terms[terms.size() - pairs_in(terms) + i].left : kNone;
    };
    while (add_round(Opcode::Add, partner)) {
      for (std::vector<Term>& terms : terms_) terms.resize(terms.size() - pairs_in(terms));
    }
    for (const std::vector<Term>& terms : terms_) pattern_.results.push_back(terms.empty() ? nothing : terms[0].left);
  }

  Unroller& unroller_;
  const Program& program_;
  const Step& step_;
  std::span<const ValueId> operands_;
  Pattern& pattern_;
  std::vector<std::vector<Term>> terms_;  // of each element of the results
};

Unroller::Unroller(const Program& program, MachineBuilder& machine, std::function<uint32_t(ValueId)> load)
    : program_(program),
      machine_(machine),
      load_(std::move(load)),
      first_lane_(program.values.size(), kNone),
      load_of_(program.values.size(), kNone) {}

bool Unroller::unroll(const Step& step) {
  const Category category = program_.operation_of(step).category;
  const bool is_linear =
      category == Category::Linear || category == Category::Rearrangement || category == Category::Bilinear;
  return unroll_elementwise(step) || (is_linear && unroll_linear(step));
}

bool Unroller::is_small(ValueId value) const {
  const ValueType& type = program_.type_of(value);
  return type.numel > 0 && type.numel <= kMostUnrolled && (type.dtype == machine_.type || type.dtype == kBool);
}

Lane Unroller::element(ValueId value, int64_t index) {
  if (const Tensor* const constant = holds(value) ? nullptr : program_.constant_of(value)) {
    if (!is_small(value)) return machine_.constant(number_at(*constant, index));
    first_lane_[value] = static_cast<uint32_t>(lanes_.size());
    for (int64_t i = 0; i < constant->numel(); ++i) lanes_.push_back(machine_.constant(number_at(*constant, i)));
  }
  if (holds(value)) return lanes_[first_lane_[value] + index];
  if (load_of_[value] == kNone) load_of_[value] = load_(value);
  return machine_.loaded(load_of_[value], index, program_.type_of(value).numel);
}

bool Unroller::unroll_elementwise(const Step& step) {
  const auto operands = program_.operands_of(step);
  const auto is_usable = [&](ValueId value) { return program_.is_defined(value) && is_small(value); };
  if (step.value_count != 1 || !is_usable(step.first_value) || !std::ranges::all_of(operands, is_usable)) return false;
  const Operation& operation = program_.operation_of(step);
  const std::optional<Formula> formula = operation.primitive->formula(machine_.type);
  const ValueType& type = program_.type_of(step.first_value);
  if (!formula) return false;
  // Only comparisons and choices keep a truth value at 0 or 1.
  if (type.dtype == kBool && operation.category != Category::Constant && formula->opcode != Opcode::Where) return false;

  std::array<const Lane*, 3> lists{};
  for (size_t i = 0; i < operands.size(); ++i) {
    const ValueType& own = program_.type_of(operands[i]);
    const bool is_plain = own.numel == type.numel || own.numel == 1;
    const Shape strides = is_plain ? Shape() : broadcast_strides(own.shape, contiguous_strides(own.shape), type.shape);
    scratch_[i].clear();
    for (int64_t at = 0; at < type.numel; ++at) {
      scratch_[i].push_back(
          element(operands[i], is_plain ? std::min(at, own.numel - 1) : offset_of(at, type.shape, strides)));
    }
    lists[i] = scratch_[i].data();
  }
  first_lane_[step.first_value] = static_cast<uint32_t>(lanes_.size());
  lanes_.resize(lanes_.size() + type.numel);
  machine_.apply(*formula, std::span(lists).first(operands.size()), std::span(lanes_).last(type.numel));
  return true;
}

/// The other operands are indices.
bool Unroller::is_linear_in(const Step& step, size_t operand) const {
  const Operation& operation = program_.operation_of(step);
  return program_.operands_of(step)[operand] != kNoValue &&
         (operation.category == Category::Bilinear || operand >= kFirstValueBit ||
          (operation.primitive->kind().reads[0] >> operand & 1) == 0);
}

bool Unroller::is_worth_unrolling(const Step& step) const {
  int64_t given = 0;
  int64_t largest = 0;
  const auto operands = program_.operands_of(step);
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i] == kNoValue) continue;
    const ValueType& type = program_.type_of(operands[i]);
    if (is_linear_in(step, i) ? type.dtype != machine_.type || type.numel == 0
                              : program_.constant_of(operands[i]) == nullptr)
      return false;
    given += type.numel;
    largest = std::max(largest, type.numel);
  }
  int64_t made = 0;
  bool are_results_small = true;
  for (ValueId value = step.first_value; value < step.first_value + step.value_count; ++value) {
    if (program_.type_of(value).dtype != machine_.type || program_.type_of(value).numel == 0) return false;
    made += program_.type_of(value).numel;
    are_results_small &= is_small(value);
  }
  if (program_.operation_of(step).category != Category::Rearrangement) {
    return are_results_small && largest <= kMostUnrolled && given <= 4 * kMostUnrolled;
  }
  // It takes small parts out of a large tensor, or joins them into one.
  return given <= kMostNumbered && (are_results_small || (largest <= kMostUnrolled && made <= given));
}

const Unroller::Pattern& Unroller::pattern_of(const Step& step) {
  const auto key_at = [&](const Step& one, size_t i) -> std::uint64_t {
    const ValueId operand = program_.operands_of(one)[i];
    return is_linear_in(one, i) ? program_.values[operand].type : std::uint64_t{1} << 32 | operand;
  };
  std::uint64_t hash = mixed(0, step.operation);
  for (size_t i = 0; i < step.operand_count; ++i) hash = mixed(hash, key_at(step, i));
  const uint32_t index = known_patterns_.find_or_add(hash, patterns_.size(), [&](uint32_t other) {
    const Step& example = *patterns_[other].example;
    bool is_same = example.operation == step.operation && example.operand_count == step.operand_count;
    for (size_t i = 0; is_same && i < step.operand_count; ++i) is_same = key_at(example, i) == key_at(step, i);
    return is_same;
  });
  if (index == patterns_.size()) Prober(*this, patterns_.emplace_back(Pattern{&step})).run();
  return patterns_[index];
}

bool Unroller::unroll_linear(const Step& step) {
  if (!is_worth_unrolling(step)) return false;
  const Pattern& pattern = pattern_of(step);
  if (pattern.is_too_long) return false;
  auto& [numbers, left, right] = scratch_;
  numbers.clear();
  for (const auto& [operand, index, constant] : pattern.sources) {
    numbers.push_back(operand == kNone ? machine_.constant(constant)
                                       : element(program_.operands_of(step)[operand], index));
  }
  for (const Pattern::Round& round : pattern.rounds) {
    left.clear(), right.clear();
    for (size_t i = 0; i < round.left.size(); ++i)
      left.push_back(numbers[round.left[i]]), right.push_back(numbers[round.right[i]]);
    numbers.resize(numbers.size() + left.size());
    machine_.apply({{}, round.opcode}, std::array<const Lane*, 2>{left.data(), right.data()},
                   std::span(numbers).last(left.size()));
  }
  auto next = static_cast<uint32_t>(lanes_.size());
  for (ValueId value = step.first_value; value < step.first_value + step.value_count; ++value) {
    first_lane_[value] = std::exchange(next, next + program_.type_of(value).numel);
  }
  for (const uint32_t result : pattern.results) lanes_.push_back(numbers[result]);
  return true;
}

DType machine_type_for(const Program& program) {
  int64_t lead = 0;
  for (const Program::Value& value : program.values) {
    if (value.type == Program::kNone || program.types[value.type].numel > kMostUnrolled) continue;
    const DType type = program.types[value.type].dtype;
    lead += static_cast<int>(type == kFloat64) - static_cast<int>(type == kFloat32);
  }
  return lead > 0 ? kFloat64 : kFloat32;
}

}  // namespace backtape::detail
