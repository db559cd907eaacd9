#include <backtape/autograd/ops.h>
#include <backtape/onnx/sizes.h>

#include <fmt/ranges.h>

#include <cmath>

namespace backtape::onnx {
namespace {

constexpr const char* kAdvice = "Compute it with ops such as arange, or fix the axis by naming it \"\" in dynamic_axes";

Samples floored(const Samples& x) {
  return x.apply([](double each) { return std::floor(each); });
}
bool is_whole(const Samples& x) { return are_same(floored(x), x); }

[[noreturn]] void refuse_number(const Samples& x) {
  fail("a size or number here was {} for different sizes of the free axes, which export cannot follow. {}",
       std::vector(std::begin(x), std::end(x)), kAdvice);
}

}  // namespace

double fixed(const Samples& x) {
  if (!is_fixed(x)) refuse_number(x);
  return x[0];
}

const Sizes::Known* Sizes::find(const Samples& size) const {
  const auto found = std::ranges::find_if(known_, [&](const Known& known) { return are_same(known.size, size); });
  return found == known_.end() ? nullptr : &*found;
}

void Sizes::note(const Value& x, const SampledShape& shape) {
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (!is_fixed(shape[axis]) && find(shape[axis]) == nullptr) known_.push_back({shape[axis], x, axis});
  }
}

std::optional<Value> Sizes::integer(const Samples& x, int factors) {
  if (const Known* const same = find(x)) return size_of(same->tensor, same->axis);
  for (const auto& [size, tensor, axis] : known_) {
    const auto other = static_cast<size_t>(
        std::ranges::find_if(size, [first = size[0]](double each) { return each != first; }) - std::begin(size));
    const double slope = std::round((x[other] - x[0]) / (size[other] - size[0]));
    const Samples rest = x - slope * size;
    if (is_fixed(rest)) return slope == 1 ? size_of(tensor, axis) + rest[0] : size_of(tensor, axis) * slope + rest[0];
    if (const Samples parts = size / x; is_fixed(parts) && is_whole(parts)) return size_of(tensor, axis) / parts[0];
    for (const double rounding : {0.0, 1.0}) {
      if (are_same(floored((size + rounding) / 2.0), x)) return (size_of(tensor, axis) + rounding) / 2.0;
    }
  }
  for (size_t i = 0; i < known_.size() && factors > 0; ++i) {
    const Samples quotient = x / known_[i].size;
    if (const auto factor = is_whole(quotient) ? integer(quotient, factors - 1) : std::nullopt)
      return size_of(known_[i].tensor, known_[i].axis) * *factor;
  }
  return std::nullopt;
}

std::optional<Value> Sizes::real(const Samples& x, DType type) {
  for (const auto& [size, tensor, axis] : known_) {
    for (const double shift : {0.0, -1.0, 1.0}) {
      for (const double power : {1.0, -1.0, 0.5, -0.5}) {
        const Samples factor = x / std::pow(Samples(size + shift), power);
        if (factor.max() - factor.min() <= (type == kFloat32 ? 3e-7 : 1e-15) * std::abs(factor[0]))
          return node("Pow", {cast(size_of(tensor, axis), type) + shift, power}) * factor[0];
      }
    }
  }
  return std::nullopt;
}

Value Sizes::number(const Samples& x, DType type) {
  if (is_fixed(x)) return graph_.constant(full({}, x[0], type));
  if (const auto whole = is_whole(x) ? integer(x, 2) : std::nullopt) return cast(*whole, type);
  if (const auto scaled = is_floating(type) ? real(x, type) : std::nullopt) return *scaled;
  refuse_number(x);
}

Value Sizes::list(const SampledShape& sizes) {
  if (std::ranges::all_of(sizes, is_fixed)) {
    Ints numbers;
    for (const Samples& size : sizes) numbers.push_back(static_cast<int64_t>(size[0]));
    return graph_.constant(tensor(numbers));
  }
  std::vector<Term> items;
  for (const Samples& size : sizes) items.emplace_back(is_fixed(size) ? list({size}) : unsqueezed(number(size), {0}));
  return items.size() == 1 ? std::get<Value>(items[0]) : node("Concat", items, {{"axis", 0}});
}

Value Sizes::reshaped(const Value& x, SampledShape shape) {
  // ONNX works out one size by itself, which is exact where a rule is only likely.
  auto inferred =
      std::ranges::find_if(shape, [&](const Samples& size) { return !is_fixed(size) && find(size) == nullptr; });
  if (std::ranges::count_if(shape, is_fixed) + 1 == std::ssize(shape))
    inferred = std::ranges::find_if_not(shape, is_fixed);
  if (std::ranges::any_of(shape, [](const Samples& size) { return size.min() == 0; }))
    return node("Reshape", {x, list(shape)}, {{"allowzero", 1}});
  if (inferred != shape.end()) *inferred = -1;
  return node("Reshape", {x, list(shape)});
}

Value Sizes::pattern(const Tensors& in_each_probe) {
  const DType type = in_each_probe[0].dtype();
  const auto sampled = [&](const auto& measure) {
    Samples samples(in_each_probe.size());
    std::ranges::transform(in_each_probe, std::begin(samples), measure);
    return samples;
  };
  const auto all_are = [&](const auto& test) { return std::ranges::all_of(in_each_probe, test); };
  const auto start_of = [](const Tensor& x) { return x.numel() == 0 ? 0 : x.flatten()[0].item(); };
  SampledShape shape;
  for (int64_t axis = 0; axis < in_each_probe[0].dim(); ++axis)
    shape.push_back(sampled([&](const Tensor& x) { return static_cast<double>(x.size(axis)); }));

  if (shape.empty()) return number(sampled([](const Tensor& x) { return x.item(); }), type);
  if (all_are([&](const Tensor& x) {
        return all(std::isnan(start_of(x)) ? isnan(x) : x == start_of(x)).template item<bool>();
      }))
    return node("Expand", {number(sampled(start_of), type), list(shape)});
  if (shape.size() == 2 && all_are([&](const Tensor& x) { return equal(x, eye(x.size(0), type)); })) {
    const Value places = range(number(shape[0]));
    return cast(is_equal(unsqueezed(places, {1}), places), type);
  }
  const auto step_of = [&](const Tensor& x) {
    return (x[-1].item() - start_of(x)) / static_cast<double>(x.numel() - 1);
  };
  const auto is_even = [&](const Tensor& x) {
    return x.dim() == 1 && x.numel() > 1 &&
           allclose(x, start_of(x) + step_of(x) * arange(x.numel(), kFloat64), 0,
                    (type == kFloat32 ? 3e-7 : 1e-15) * std::max(std::abs(start_of(x)), std::abs(x[-1].item())));
  };
  require(all_are(is_even),
          "a {} constant here was made by C++ code for the sizes of the free axes, which export cannot follow. {}",
          in_each_probe[0].shape(), kAdvice);
  Samples step = sampled(step_of);
  if (step.max() - step.min() <= 3e-7 * std::abs(step[0])) step = step.sum() / static_cast<double>(step.size());
  const DType wide = std::max(type, kInt64);
  const Value places = cast(range(number(shape[0])), wide);
  const Samples start = sampled(start_of);
  const Value scaled = is_fixed(step) && step[0] == 1 ? places : places * number(step, wide);
  return cast(is_fixed(start) && start[0] == 0 ? scaled : scaled + number(start, wide), type);
}

}  // namespace backtape::onnx
