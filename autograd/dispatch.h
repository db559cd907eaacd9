#pragma once

// `dispatch` runs a primitive and puts it on the tape. Under a transform, it hands the primitive over instead.

#include <backtape/autograd/entry.h>
#include <backtape/autograd/kinds.h>
#include <backtape/autograd/wrapper.h>

#include <array>
#include <tuple>

namespace backtape::detail {

/// Within its scope, ops are a kernel's private arithmetic: nothing records, transforms, observes or audits them.
class [[nodiscard]] Unrecorded {
  Override<bool> unrecorded_{context.grad_enabled, false};
  Override<Transform*> untransformed_{context.transform, nullptr};
  Override<Observer*> unobserved_{context.observer, nullptr};
  Override<RuleAudit*> unaudited_{context.audit, nullptr};
};

/// Appends a number, or the numbers in a list, a tuple, an optional or a struct that gives its `attributes()`.
template <class T>
void append_attribute(Attributes& list, const T& value) {
  if constexpr (Number<T> || std::is_enum_v<T>) {
    list.push_back(static_cast<double>(value));
  } else if constexpr (requires { value.attributes(); }) {
    append_attribute(list, value.attributes());
  } else if constexpr (requires { value.has_value(); }) {
    value ? append_attribute(list, *value) : list.push_back(__builtin_nan(""));
  } else if constexpr (requires { std::begin(value); }) {
    for (const auto& item : value) append_attribute(list, item);
    list.push_back(__builtin_inf());  // so that two lists do not run together
  } else {
    std::apply([&](const auto&... item) { (append_attribute(list, item), ...); }, value);
  }
}

/// The arity of a primitive whose `run` takes its Inputs as a list.
inline constexpr std::size_t kAnyArity = std::dynamic_extent;

/// The struct P as a Primitive. Its `run` takes kArity tensors. It gives a Tensor, an array of one result and its
/// residuals, or Values that are all results. Each is a handle that nothing else holds. If it has members, it ties
/// them in `attributes()`. It may have any other function of Primitive; `pure()`, if it can write in place; and
/// `keep(inputs, results)`, which is called on the copy that the tape holds.
template <class P, std::size_t kArity>
class PrimitiveOf final : public Primitive {
  using InputList = std::span<const Tensor* const, kArity>;
  template <class K>
  static constexpr bool kIs = std::derived_from<std::remove_cvref_t<decltype(P::kind)>, K>;

  static auto spread(InputList inputs, const auto& function) {
    if constexpr (kArity == kAnyArity) {
      return function(inputs);
    } else {
      return [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
        return function(*inputs[kIndex]...);
      }(std::make_index_sequence<kArity>());
    }
  }

  static auto run(const P& op, InputList inputs) {
    // The commonest ops call nothing but a kernel, and are spared the guard.
    [[maybe_unused]] const std::conditional_t<kIs<kinds::Elementwise>, std::false_type, Unrecorded> unrecorded{};
    return spread(inputs, [&](const auto&... each) { return op.run(each...); });
  }

  static std::span<Tensor> as_span(Tensor& value) { return {&value, 1}; }
  static std::span<Tensor> as_span(std::span<Tensor> values) { return values; }
  static Values as_values(auto values) {
    if constexpr (std::same_as<decltype(values), Values>) return values;
    return {std::make_move_iterator(as_span(values).begin()), std::make_move_iterator(as_span(values).end())};
  }

 public:
  // NOLINTNEXTLINE(modernize-pass-by-value): most are plain data, which would be copied twice
  explicit PrimitiveOf(const P& op) : op_(op) {}

  static auto apply(const P& op, InputList inputs) {
    const bool is_intercepted = is_transforming() || any_wrapper(inputs);
    auto values = is_intercepted ? intercepted<decltype(run(op, inputs))>(op, inputs) : run(op, inputs);
    if (!is_intercepted) add_to_tape(op, inputs, as_span(values));
    return values;
  }

  const Kind& kind() const override { return op_.kind; }
  Category category() const override { return op_.kind.kCategory; }
  std::size_t result_count(std::size_t values) const override { return results_among(values); }
  Values run(Inputs inputs) const override { return as_values(run(op_, InputList(inputs))); }
  Values dispatch(Inputs inputs) const override {
    if (is_transforming() || any_wrapper(inputs)) return intercept(*this, inputs);
    auto values = run(op_, InputList(inputs));
    add_to_tape(op_, InputList(inputs), as_span(values));
    return as_values(std::move(values));
  }
  void record(Inputs inputs, std::span<Tensor> values) const override { add_to_tape(op_, InputList(inputs), values); }
  void backward(ReverseStep& step) const override { op_.kind.backward(op_, *this, step); }
  Values tangents(const ForwardStep& step) const override { return op_.kind.tangents(op_, step); }
  Values batch(const BatchStep& step) const override {
    if constexpr (requires { op_.batch(step); }) {
      return as_values(op_.batch(step));
    } else if constexpr (requires { op_.batched(step.size); }) {
      return batch_as(PrimitiveOf(op_.batched(step.size)), step);
    } else {
      return op_.kind.batch(step);
    }
  }
  Values composed([[maybe_unused]] Inputs inputs) const override {
    if constexpr (kIs<kinds::Fused>)
      return as_values(spread(InputList(inputs), [&](const auto&... x) { return op_.composed(x...); }));
    return {};
  }
  bool locate([[maybe_unused]] Region& box, [[maybe_unused]] const Shape& input) const override {
    if constexpr (requires { op_.locate(box, input); }) return op_.locate(box, input);
    return false;
  }
  Generator* generator() const override {
    if constexpr (requires { op_.generator(); }) return op_.generator();
    return nullptr;
  }

  std::shared_ptr<const Primitive> copy() const override {
    if constexpr (requires { op_.pure(); }) return std::make_shared<PrimitiveOf>(op_.pure());
    return std::make_shared<PrimitiveOf>(op_);
  }
  bool append_attributes([[maybe_unused]] Attributes& list) const override {
    if constexpr (requires { op_.attributes(); }) return append_attribute(list, op_), true;
    return std::is_empty_v<P>;
  }
  std::optional<Formula> formula([[maybe_unused]] DType type) const override {
    if constexpr (requires { op_.formula(type); }) return op_.formula(type);
    return std::nullopt;
  }
  std::optional<Summation> summation() const override {
    if constexpr (requires { op_.summation(); }) return op_.summation();
    return std::nullopt;
  }

 private:
  static std::size_t results_among(std::size_t values) {
    return std::same_as<decltype(run(std::declval<P>(), std::declval<InputList>())), Values> ? values : 1;
  }

  template <class Out>
  [[gnu::noinline]] static Out intercepted(const P& op, InputList inputs) {
    Values values = intercept(PrimitiveOf(op), inputs);
    if constexpr (std::same_as<Out, Values>) return values;
    Out out;
    std::ranges::move(values, as_span(out).begin());
    return out;
  }

  static void add_to_tape(const P& op, InputList inputs, std::span<Tensor> values) {
    const std::span<const Tensor> results = values.first(results_among(values.size()));
    if (context.observer != nullptr || context.shard != nullptr) [[unlikely]] {
      announce(results, inputs);
    }
    if constexpr (!kIs<kinds::Constant>) {
      if (!wants_entry(results, inputs)) return;
      Entry& entry = Entry::create(op.kind, inputs, values, results.size(), sizeof(PrimitiveOf));
      auto* const kept = new (entry.room()) PrimitiveOf(op);
      entry.primitive = kept;
      if constexpr (requires { kept->op_.keep(inputs, results); }) kept->op_.keep(inputs, results);
    }
  }

  P op_;
};

/// The primitive's result, or its results if it gives Values. An optional input may be undefined.
template <class P, std::size_t kArity>
auto dispatch(const P& op, std::span<const Tensor* const, kArity> inputs) {
  auto values = PrimitiveOf<P, kArity>::apply(op, inputs);
  if constexpr (requires { std::get<0>(values); }) {
    return std::move(values[0]);
  } else {
    return values;
  }
}

template <class P, std::derived_from<Tensor>... Each>
auto dispatch(const P& op, const Each&... each) {
  const std::array<const Tensor*, sizeof...(Each)> inputs = {&each...};
  return dispatch(op, std::span(inputs));
}

}  // namespace backtape::detail
