#include <backtape/autograd/compiler/fusion.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/ops/reducer.h>

#include <unordered_map>

namespace backtape::detail {
namespace {

using std::uint32_t;

/// As for one op, the results are laid out like the first input that has all the elements. If none has, axes that are
/// too short for a vector go first, and later passes follow that.
Shape order_for(const Shape& shape, std::span<const Tensor> inputs) {
  constexpr int64_t kShort = 8;
  const auto is_whole = [&](const Tensor& x) {
    return x.shape() == shape && (x.is_contiguous() || extent(shape, x.strides()) >= x.numel());
  };
  const auto model = std::ranges::find_if(inputs, is_whole);
  if (model != inputs.end() && !model->is_contiguous()) return memory_order(shape, model->strides());
  Shape order = order_with_last(shape.size(), shape.size() - 1);
  const auto is_partly_repeated = [](const Tensor& x) { return x.numel() > 1 && extent(x.shape(), x.strides()) > 1; };
  if (model == inputs.end() && std::ranges::any_of(inputs, is_partly_repeated)) {
    for (int64_t turns = 1; turns < shape.size() && shape[order.back()] < kShort; ++turns)
      std::ranges::rotate(order, order.end() - 1);
  }
  return order;
}

using kernels::FusedKernel;
using kernels::Link;
using kernels::Opcode;

/// Adds steps to a kernel, and joins neighbours of plain arithmetic into chains.
class StepWriter {
 public:
  explicit StepWriter(FusedKernel& kernel) : kernel_(kernel) {}

  /// `is_last_read(operand)` says whether nothing reads it after this step.
  void add(const Formula& formula, DType type, uint32_t result, std::span<const uint32_t> operands,
           const auto& is_last_read) {
    const Opcode opcode = formula.opcode;
    kernel_.cycles_per_8 += formula.map.cycles_per_8 / 2;
    if (!is_floating(type) || (opcode > Opcode::Neg && opcode != Opcode::Square)) {
      FusedKernel::Call call{formula.map, result, {}};
      std::ranges::copy(operands, call.operands.begin());
      return add_in_full(call, operands);
    }
    const auto* const last = kernel_.steps.empty() ? nullptr : std::get_if<FusedKernel::Chain>(&kernel_.steps.back());
    if (last == nullptr || last->type != type) kernel_.steps.emplace_back(FusedKernel::Chain{type, {}});
    std::vector<Link>& links = std::get<FusedKernel::Chain>(kernel_.steps.back()).links;
    // A chain ends with a store of its running value, which the next op can go on from.
    const auto held = links.empty() ? operands.end() : std::ranges::find(operands, links.back().operand);
    const bool is_square = opcode == Opcode::Square || (opcode == Opcode::Mul && operands[0] == operands[1]);
    const bool is_unary = is_square || opcode == Opcode::Neg;
    if (held == operands.end()) {
      links.push_back({Link::Load, operands[0]});
    } else if (is_last_read(*held) && (is_unary || operands[0] != operands[1])) {
      links.pop_back();
    }
    const bool is_reversed = held != operands.end() && held != operands.begin();
    const Link::Op op = is_square               ? Link::Square
                        : opcode == Opcode::Neg ? Link::Neg
                        : opcode == Opcode::Add ? Link::Add
                        : opcode == Opcode::Mul ? Link::Mul
                        : opcode == Opcode::Sub ? (is_reversed ? Link::SubFrom : Link::Sub)
                                                : (is_reversed ? Link::DivInto : Link::Div);
    links.insert(links.end(), {{op, is_reversed ? operands.front() : operands.back()}, {Link::Store, result}});
  }

  void add_in_full(const auto& step, std::span<const uint32_t> operands) {
    for (const uint32_t operand : operands) {
      if (operand < kernel_.first_output) kernel_.is_read_in_full[operand] = true;
    }
    kernel_.steps.emplace_back(step);
  }

 private:
  FusedKernel& kernel_;
};

}  // namespace

bool FusionGroup::is_elementwise(const Program& program, const Step& step) {
  // A change of layout is no use inside a pass.
  return program.formula_of(step) && program.type_of(step.first_value).numel > 0 &&
         std::string_view(program.operation_of(step).primitive->kind().name) != "contiguous";
}

bool FusionGroup::is_sum(const Program& program, const Step& step) {
  // Each thread needs sums of its own, so they must be few beside the elements.
  constexpr int64_t kLeastTerms = 64;
  constexpr int64_t kForOneThread = 1 << 14;
  if (!program.operation_of(step).primitive->summation()) return false;
  const ValueType& terms = program.type_of(program.operands_of(step)[0]);
  const int64_t count = terms.numel / std::max<int64_t>(program.type_of(step.first_value).numel, 1);
  return is_floating(terms.dtype) && count >= (terms.numel <= kForOneThread ? 2 : kLeastTerms);
}

bool FusionGroup::is_full() const {
  // One more step adds at most three inputs and a result.
  constexpr size_t kMostSteps = 512;
  return 1 + inputs.size() + open_values + 4 > kernels::kMaxFusedArrays || steps.size() >= kMostSteps;
}

Fusion::Fusion(const Program& program, const FusionGroup& group, const std::function<bool(ValueId)>& is_needed_later)
    : shape_(group.shape) {
  std::unordered_map<ValueId, uint32_t> operand_of;
  std::unordered_map<ValueId, const Step*> last_use;
  uint32_t count = 1;
  for (const ValueId input : group.inputs) operand_of[input] = count++;
  for (const bool are_sums : {false, true}) {
    (are_sums ? kernel_.first_sum : kernel_.first_output) = count;
    for (const Step* step : group.steps) {
      const std::optional<Summation> sum = program.operation_of(*step).primitive->summation();
      if (sum.has_value() != are_sums || !is_needed_later(step->first_value)) continue;
      operand_of[step->first_value] = count++;
      results.push_back(step->first_value);
      result_types_.push_back({program.type_of(step->first_value), sum ? sum->axes : 0});
    }
  }
  for (const Step* step : group.steps) {
    for (const ValueId operand : program.operands_of(*step)) last_use[operand] = step;
  }

  const uint32_t first_temporary = count;
  std::vector<uint32_t> free;
  const auto temporary = [&] {
    if (free.empty()) return count++;
    const uint32_t taken = free.back();
    return free.pop_back(), taken;
  };
  StepWriter writer(kernel_);
  for (const Step* step : group.steps) {
    const ValueType& type = program.type_of(step->first_value);
    pool::Vector<uint32_t> operands;
    pool::Vector<uint32_t> finished;
    bool may_overwrite = true;
    for (const ValueId operand : program.operands_of(*step)) {
      const uint32_t number = operands.emplace_back(operand_of.at(operand));
      const DType own = program.type_of(operand).dtype;
      kernel_.widest_element = std::max({kernel_.widest_element, element_size(own), element_size(type.dtype)});
      may_overwrite &= own == type.dtype;
      if (number >= first_temporary && last_use[operand] == step && std::ranges::count(finished, number) == 0)
        finished.push_back(number);
    }
    const auto is_last_read = [&](uint32_t operand) { return std::ranges::count(finished, operand) > 0; };
    if (const std::optional<Summation> sum = program.operation_of(*step).primitive->summation()) {
      if (sum->averages) {
        // Dividing first keeps the total from overflowing.
        const double share = static_cast<double>(type.numel) / static_cast<double>(shape_.numel());
        finished.push_back(temporary());
        writer.add({{kernels::of(type.dtype).scale_to[type.dtype], share}}, type.dtype, finished.back(), operands,
                   is_last_read);
        operands[0] = finished.back();
      }
      writer.add_in_full(FusedKernel::AddToSum{operand_of.at(step->first_value), operands[0]}, operands);
      may_overwrite = false;
    } else if (const std::optional<Formula> formula = program.formula_of(*step)) {
      if (may_overwrite) free.insert(free.end(), finished.begin(), finished.end());
      if (!operand_of.contains(step->first_value)) operand_of[step->first_value] = temporary();
      writer.add(*formula, type.dtype, operand_of[step->first_value], operands, is_last_read);
    }
    if (!may_overwrite) free.insert(free.end(), finished.begin(), finished.end());
  }
  kernel_.operand_count = count;
  kernel_.cycles_per_8 += static_cast<int64_t>(results.size());
}

Values Fusion::run(std::span<const Tensor> inputs) const {
  const Shape order = order_for(shape_, inputs);
  pool::Vector<kernels::Array> arrays;
  arrays.reserve(1 + inputs.size() + results.size());
  arrays.push_back({nullptr, strides_in_order(shape_, order)});
  for (const Tensor& x : inputs)
    arrays.push_back({data(x), broadcast_strides(x.shape(), x.strides(), shape_), x.dtype()});

  Values values;
  values.reserve(results.size());
  for (const auto& [type, summed_axes] : result_types_) {
    const ReducedAxes axes{summed_axes, type.shape.size() == shape_.size()};
    Shape strides = summed_axes == 0 ? arrays[0].strides : strides_in_order(axes.kept(shape_), order);
    Shape own_strides;
    for (int64_t axis = 0; axis < shape_.size(); ++axis) {
      if (axes.keepdim || !axes.has(axis)) own_strides.push_back(strides[axis]);
      if (axes.has(axis)) strides[axis] = 0;
    }
    values.push_back(allocate(type.shape, own_strides, type.dtype));
    arrays.push_back({data(values.back()), strides, type.dtype});
  }
  kernels::run_fused(kernel_, shape_, arrays);
  return values;
}

}  // namespace backtape::detail
