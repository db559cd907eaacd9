#include <backtape/autograd/ops.h>
#include <backtape/onnx/probes.h>
#include <backtape/onnx/rules.h>

#include <fmt/ranges.h>

#include <cmath>

namespace backtape::onnx {
namespace {

using detail::Program, detail::Step, detail::ValueId;

/// Below it, ops and users take shortcuts, and a size is easily taken for a broadcast one.
constexpr int64_t kLeastOrdinary = 3;

/// A file has no generator and no state.
void require_pure(const detail::Traced& traced, size_t arguments) {
  const Program& program = traced.program;
  const auto refuse = [](const Step& step, const char* fault, const char* advice) {
    const detail::StepScope scope(step);
    fail("it {}, which an exported model cannot. If the model is in training mode, call eval(); otherwise {}", fault,
         advice);
  };
  const auto drawn = std::span(program.inputs).last(traced.draws.size());
  const auto new_values = std::span(program.outputs).last(traced.changed.size());
  for (const Step& step : program.steps) {
    if (std::ranges::find_first_of(program.operands_of(step), drawn) != program.operands_of(step).end())
      refuse(step, "uses random numbers", "pass them as an input");
    for (size_t i = 0; i < new_values.size(); ++i) {
      if (new_values[i].value == step.first_value && traced.changed[i] >= arguments)
        refuse(step, "changes a tensor outside the function", "return the new values");
    }
  }
}

/// The ops that the user called on the inputs, each with the numbers that it was given.
std::vector<std::pair<const Step*, std::vector<double>>> calls_in(const Program& program) {
  std::vector<std::pair<const Step*, std::vector<double>>> calls;
  for (const Step& step : program.steps) {
    const std::string_view name = step.name;
    // These two do nothing where there is nothing to do.
    if (name == "contiguous" || name == "sum_to" || program.constant_of(step.first_value) != nullptr) continue;
    if (calls.empty() || name != calls.back().first->name) calls.emplace_back(&step, std::vector<double>());
    const detail::Operation& operation = program.operation_of(step);
    if (name != operation.primitive->kind().name || operation.category != detail::Category::Elementwise) continue;
    for (const ValueId operand : program.operands_of(step)) {
      const Tensor* const constant = program.constant_of(operand);
      if (constant != nullptr && constant->dim() == 0) calls.back().second.push_back(constant->item());
    }
  }
  return calls;
}

/// Inside an op, a small size may take other steps than the probes do. But the user must call the same ops.
void require_same_calls(const std::vector<Probe>& probes, const Probe& small) {
  std::vector<decltype(calls_in(small.program()))> all;
  for (const Probe& probe : probes) all.push_back(calls_in(probe.program()));
  const auto& usual = all[0];
  const auto own = calls_in(small.program());
  for (size_t i = 0; i < std::max(usual.size(), own.size()); ++i) {
    const auto has_same_numbers = [&](const auto& calls) {
      return i < calls.size() &&
             std::ranges::equal(std::as_bytes(std::span(calls[i].second)), std::as_bytes(std::span(usual[i].second)));
    };
    const Step* const expected = i < usual.size() ? usual[i].first : nullptr;
    const Step* const found = i < own.size() ? own[i].first : nullptr;
    if (expected == nullptr || found == nullptr || std::string_view(expected->name) != found->name ||
        (std::ranges::all_of(all, has_same_numbers) && !has_same_numbers(own)))
      refuse_difference(probes[0], expected, small, found);
  }
}

/// A size far above `size`, at which a probe is still cheap, and at which each slice's fixed bound cuts something off.
int64_t far_size(const Program& program, int64_t size) {
  constexpr double kCheapElements = 1 << 22;
  constexpr double kFarthestBound = 8192;
  double elements = 1;
  double far = 0;
  for (const Step& step : program.steps) {
    elements += static_cast<double>(program.type_of(step.first_value).numel);
    const detail::Operation& operation = program.operation_of(step);
    if (std::string_view("slice") != operation.primitive->kind().name || !operation.is_comparable) continue;
    const std::vector<double>& slice = operation.attributes;
    if (program.type_of(program.operands_of(step)[0]).shape[static_cast<int64_t>(slice[0])] != size) continue;
    for (const double bound : {std::abs(slice[1]), std::abs(slice[3])})
      far = bound <= kFarthestBound ? std::max(far, bound) : far;
  }
  // The work may grow with the square of the size.
  const double ratio = std::max({2.0, std::sqrt(kCheapElements / elements), far / static_cast<double>(size) + 1});
  return size * std::lround(std::max(2.0, std::min(ratio, 1 + kFarthestBound / static_cast<double>(size))));
}

class Prober {
 public:
  Prober(const detail::ListFunction& function, const Tensors& examples, const std::vector<FreeAxis>& axes,
         Location where)
      : function_(function), examples_(examples), axes_(axes), where_(where) {}

  /// The examples are repeated or cut, so that their values stay ones that the function accepts.
  Probe at(const Ints& sizes) const {
    Tensors inputs;
    for (const Tensor& example : examples_) inputs.push_back(example.detach());
    std::vector<std::string> words;
    for (size_t i = 0; i < axes_.size(); ++i) {
      for (const auto& [input, axis] : axes_[i].places)
        inputs[input] = index_select(inputs[input], axis, arange(sizes[i]) % axes_[i].size);
      words.push_back(fmt::format("{} = {}", axes_[i].name, sizes[i]));
    }
    for (Tensor& input : inputs) input = input.clone();
    return {sizes, fmt::format("{}", fmt::join(words, ", ")),
            detail::trace_for_export(function_, inputs, where_, has_own_op)};
  }

  /// Nothing if the function refuses the sizes.
  std::optional<Probe> try_at(const Ints& sizes) {
    try {
      return at(sizes);
    } catch (const std::exception& error) {
      if (refusal.empty()) refusal = error.what();
      return std::nullopt;
    }
  }

  /// At the first of the candidates that the function accepts for one axis.
  std::optional<Probe> first_of(Ints sizes, size_t axis, const Ints& candidates) {
    for (const int64_t size : candidates) {
      sizes[axis] = size;
      if (auto probe = size >= kLeastOrdinary ? try_at(sizes) : std::nullopt) return probe;
    }
    return std::nullopt;
  }

  [[noreturn]] void refuse(const FreeAxis& axis) const {
    detail::with_caller("export", where_, [&] {
      fail(
          "the axis \"{}\" cannot be free, since the function fails at other sizes than {}: {}. Take the size from the "
          "input, or fix the axis by naming it \"\" in dynamic_axes",
          axis.name, axis.size, refusal);
    });
    __builtin_unreachable();
  }

  std::string refusal;  // the first

 private:
  const detail::ListFunction& function_;
  const Tensors& examples_;
  const std::vector<FreeAxis>& axes_;
  Location where_;
};

}  // namespace

void refuse_difference(const Probe& first, const Step* in_first, const Probe& second, const Step* in_second) {
  const auto described = [](const Step* step) {
    return step == nullptr ? "nothing" : fmt::format("{} at {}", step->name, to_string(step->where));
  };
  throw Error(fmt::format(
      "export: what the function does depends on a free size. With {} it has {}, which differs from {} with {}. Write "
      "loops and branches over that size as ops, or fix the axis by naming it \"\" in dynamic_axes",
      first.description, described(in_first), described(in_second), second.description));
}

std::vector<Probe> probes_of(const detail::ListFunction& function, const Tensors& examples,
                             const std::vector<FreeAxis>& axes, Location where) {
  Prober prober(function, examples, axes, where);
  Ints sizes;
  for (const FreeAxis& axis : axes) sizes.push_back(axis.size);
  std::vector<Probe> probes = {prober.at(sizes)};
  require_pure(probes[0].traced, examples.size());

  std::vector<Probe> small;
  for (size_t i = 0; i < axes.size(); ++i) {
    if (sizes[i] >= kLeastOrdinary) continue;
    std::optional<Probe> larger = prober.first_of(sizes, i, {3, 4, 8, 16, 32});
    if (!larger) prober.refuse(axes[i]);
    sizes = larger->sizes;
    small.push_back(std::exchange(probes[0], std::move(*larger)));
  }

  Ints all_changed = sizes;
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t n = sizes[i];
    const int64_t far = far_size(probes[0].program(), n);
    const size_t before = probes.size();
    prober.refusal.clear();
    // A model may want multiples of its strides, or have a greatest length.
    for (const Ints& candidates : {Ints{n + 1, n + 2, n + 4, n + 8, n + 16, n + 32, n - 2, n - 64},
                                   Ints{n - 1, n - 4, n - 8, n - 16, n - 32, n + 3, n + 64},
                                   Ints{far + 3, far, 2 * n + 3, 2 * n, n / 2, n / 2 + 1}}) {
      std::optional<Probe> probe = prober.first_of(sizes, i, candidates);
      if (probe && std::ranges::count(probes, probe->sizes, &Probe::sizes) == 0) probes.push_back(std::move(*probe));
    }
    if (probes.size() < before + 2) prober.refuse(axes[i]);
    all_changed[i] = probes[before].sizes[i];
    for (int64_t size = 1; size < kLeastOrdinary; ++size) {
      Ints tiny = sizes;
      tiny[i] = size;
      if (std::optional<Probe> probe = prober.try_at(tiny)) small.push_back(std::move(*probe));
    }
  }
  if (auto probe = axes.size() > 1 ? prober.try_at(all_changed) : std::nullopt) probes.push_back(std::move(*probe));
  for (const Probe& probe : small) require_same_calls(probes, probe);
  return probes;
}

}  // namespace backtape::onnx
