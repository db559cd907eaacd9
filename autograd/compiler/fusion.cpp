#include <backtape/autograd/compiler/fusion.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/ops/reducer.h>

#include <unordered_map>

namespace backtape::detail {
namespace {

using std::uint32_t;

std::optional<Formula> formula_of(const Program& program, const Step& step) {
  const auto operands = program.operands_of(step);
  if (step.value_count != 1 || operands.empty() || operands.back() == kNoValue) return std::nullopt;
  return program.operation_of(step).primitive->formula(program.type_of(operands.back()).dtype);
}

}  // namespace

bool FusionGroup::is_elementwise(const Program& program, const Step& step) {
  // A change of layout is no use inside a pass.
  return formula_of(program, step) && program.type_of(step.first_value).numel > 0 &&
         std::string_view(program.operation_of(step).primitive->kind().name) != "contiguous";
}

bool FusionGroup::is_sum(const Program& program, const Step& step) {
  // Each thread needs sums of its own, so they must be few beside the elements.
  constexpr int64_t kLeastTerms = 64;
  if (!program.operation_of(step).primitive->summation()) return false;
  const ValueType& terms = program.type_of(program.operands_of(step)[0]);
  return is_floating(terms.dtype) && terms.numel >= kLeastTerms * program.type_of(step.first_value).numel;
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
  for (const Step* step : group.steps) {
    const ValueType& type = program.type_of(step->first_value);
    kernels::FusedKernel::Step own = {{}, 0, {}};
    bool may_overwrite = true;
    std::vector<uint32_t> finished;
    for (size_t i = 0; const ValueId operand : program.operands_of(*step)) {
      const uint32_t number = own.operands[i++] = operand_of.at(operand);
      const int64_t size = element_size(program.type_of(operand).dtype);
      kernel_.widest_element = std::max({kernel_.widest_element, size, element_size(type.dtype)});
      may_overwrite &= program.type_of(operand).dtype == type.dtype;
      if (number >= first_temporary && last_use[operand] == step && std::ranges::count(finished, number) == 0)
        finished.push_back(number);
    }
    if (const std::optional<Formula> formula = formula_of(program, *step)) {
      own.function = formula->map;
    } else if (program.operation_of(*step).primitive->summation().value_or(Summation()).averages) {
      // Dividing first keeps the total from overflowing.
      const double share = static_cast<double>(type.numel) / static_cast<double>(shape_.numel());
      kernel_.steps.push_back({{kernels::of(type.dtype).scale_to[type.dtype], share}, temporary(), own.operands});
      finished.push_back(own.operands[0] = kernel_.steps.back().result);
    }
    if (may_overwrite) free.insert(free.end(), finished.begin(), finished.end());
    if (!operand_of.contains(step->first_value)) operand_of[step->first_value] = temporary();
    if (!may_overwrite) free.insert(free.end(), finished.begin(), finished.end());
    own.result = operand_of[step->first_value];
    kernel_.steps.push_back(own);
    kernel_.cycles_per_8 += own.function.cycles_per_8 / 2;
  }
  kernel_.operand_count = count;
  kernel_.cycles_per_8 += static_cast<int64_t>(results.size());
}

Values Fusion::run(std::span<const Tensor> inputs) const {
  // As for one op, the results are laid out like the first input that has all the elements.
  const auto is_whole = [&](const Tensor& x) {
    return x.shape() == shape_ && (x.is_contiguous() || extent(shape_, x.strides()) >= x.numel());
  };
  const auto model = std::ranges::find_if(inputs, is_whole);
  const Shape order = model == inputs.end() || model->is_contiguous()
                          ? order_with_last(shape_.size(), shape_.size() - 1)
                          : memory_order(shape_, model->strides());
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
