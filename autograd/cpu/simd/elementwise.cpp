#include <backtape/autograd/cpu/formula_parts.h>
#include <backtape/autograd/cpu/simd/functions.h>

#include <utility>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

using namespace formula;

/// Applies Formula(parameter, inputs...) to float arrays, a vector at a time.
template <class T, class Formula, size_t... kInput>
[[gnu::flatten]] void map_packs(int64_t count, void* out, const void* const* in, double parameter) {
  using P = Pack<T>;
  const T* const inputs[] = {static_cast<const T*>(in[kInput])...};
  T* const result = static_cast<T*>(out);
  const P p = parameter;
  // A masked store would stall the next op's load, which matters in chains of scalar ops.
  if (count == 1) {
    *result = Formula()(p, P::splat(*inputs[kInput])...).first_lane();
    return;
  }
  for_each_pack<T>(count, [&](int64_t i, int64_t lanes) {
    Formula()(p, P::load(inputs[kInput] + i, lanes)...).store(result + i, lanes);
  });
}

// Vectorizers refuse loads of bool.
template <class T>
using Stored = std::conditional_t<std::same_as<T, bool>, uint8_t, T>;

/// Applies Formula(parameter, inputs...) an element at a time, in a loop that compilers vectorize.
template <class Formula, class Out, class... In>
void map_elements(int64_t count, void* out, const void* const* in, double parameter) {
  [&]<size_t... kInput>(std::index_sequence<kInput...>) {
    [](int64_t n, double p, Stored<Out>* result, const Stored<In>*... inputs) {
      for (int64_t i = 0; i < n; ++i) result[i] = static_cast<Out>(Formula()(p, inputs[i]...));
    }(count, parameter, static_cast<Stored<Out>*>(out), static_cast<const Stored<In>*>(in[kInput])...);
  }(std::index_sequence_for<In...>());
}

template <class T, size_t>
using Repeated = T;

template <class T, class Formula, size_t... kInput>
MapKernel arithmetic(Formula /*formula*/, std::index_sequence<kInput...> /*inputs*/) {
  if constexpr (std::floating_point<T>) {
    return map_packs<T, Formula, kInput...>;
  } else {
    return map_elements<Formula, T, Repeated<T, kInput>...>;
  }
}

template <class T, size_t kInputs = 2, class Formula>
MapKernel arithmetic(Formula formula) {
  return arithmetic<T>(formula, std::make_index_sequence<kInputs>());
}

template <class Out, class... In, class Formula>
MapKernel elementwise(Formula /*formula*/) {
  return map_elements<Formula, Out, In...>;
}

/// Integers wrap around on overflow, as in PyTorch.
template <class V>
HWY_INLINE auto wrapping(V value) {
  if constexpr (std::integral<V>) {
    return static_cast<uint64_t>(value);
  } else {
    return value;
  }
}

/// The op refuses an integer divisor of 0, and −1 could overflow.
HWY_INLINE int64_t truncated_remainder(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }
template <class T>
HWY_INLINE Pack<T> truncated_remainder(Pack<T> a, Pack<T> b) {
  // The lanes past the end hold zeros, which would take the slow way.
  const Mask<T> is_void = b == 0;
  return where(is_void, NAN, fmod(a, where(is_void, 1, b)));
}

/// A negative exponent gives the integer part of the true power.
int64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0 && abs(base) != 1) return 0;
  uint64_t result = 1;
  uint64_t square = wrapping(base);
  for (uint64_t bits = wrapping(abs(exponent)); bits != 0; bits /= 2, square *= square) {
    if (bits % 2 == 1) result *= square;
  }
  return static_cast<int64_t>(result);
}

/// exp(y log x) in float64, which leaves float32 correctly rounded nearly always.
[[gnu::flatten]] void power_of_floats(int64_t count, void* out, const void* const* in, double /*parameter*/) {
  using P = Pack<double>;
  const hn::Rebind<float, P::Tag> narrow;
  const auto* const bases = static_cast<const float*>(in[0]);
  const auto* const exponents = static_cast<const float*>(in[1]);
  for_each_pack<double>(count, [&](int64_t start, int64_t lanes) {
    const auto widened = [&](const float* from) -> P {
      float values[P::kLanes] = {};
      copy_few<P::kLanes>(lanes, values, from + start);
      return hn::PromoteTo(P::Tag(), hn::LoadU(narrow, values));
    };
    const P x = widened(bases);
    const P y = widened(exponents);
    const P exponent = y * hn::Log(P::Tag(), x.raw);
    float result[P::kLanes];
    hn::StoreU(hn::DemoteTo(narrow, bounded_exp(exponent).raw), narrow, result);
    const uint64_t rare = (!((x > 0) & (x <= FLT_MAX) & (exponent < 700))).bits();
    for (int64_t i = 0; rare >> i != 0 && i < lanes; ++i) {
      if ((rare >> i & 1) != 0) result[i] = ::powf(bases[start + i], exponents[start + i]);
    }
    copy_few<P::kLanes>(lanes, static_cast<float*>(out) + start, result);
  });
}

/// Pixels become floats at every step of a training, and compilers widen bytes in too many moves.
void scale_bytes(int64_t count, void* out, const void* const* in, double parameter) {
  using P = Pack<float>;
  const auto* const bytes = static_cast<const uint8_t*>(in[0]);
  auto* const result = static_cast<float*>(out);
  int64_t i = 0;
  for (; i + P::kLanes <= count; i += P::kLanes) {
    const auto whole =
        hn::PromoteTo(hn::Rebind<int32_t, P::Tag>(), hn::LoadU(hn::Rebind<uint8_t, P::Tag>(), bytes + i));
    (P::from_integers(whole) * parameter).store(result + i);
  }
  for (; i < count; ++i) result[i] = static_cast<float>(bytes[i]) * static_cast<float>(parameter);
}

template <class T, Domain kDomain, class Value, class Gradient>
void add_unary(Kernels& kernels, Unary op, Value /*value*/, Gradient /*gradient*/) {
  if constexpr (std::floating_point<T>) {
    kernels.unary[op] = map_packs<T, Value, 0>;
    kernels.unary_gradient[op] = map_packs<T, Gradient, 0, 1>;
  } else if constexpr (std::same_as<T, int64_t> && kDomain == Domain::Exact) {
    kernels.unary[op] = map_elements<Value, T, T>;
  }
}

template <class From, class To>
void add_cast(Kernels& kernels) {
  kernels.cast_to[dtype_of<To>] = elementwise<To, From>([](double, auto x) {
    if constexpr (std::floating_point<From> && std::integral<To> && !std::same_as<To, bool>) {
      return x > -0x1p63 && x < 0x1p63 ? static_cast<int64_t>(x) : INT64_MIN;  // C++ leaves the rest undefined
    } else {
      return x;
    }
  });
  if constexpr (std::floating_point<To>) {
    kernels.scale_to[dtype_of<To>] =
        elementwise<To, From>([](double p, auto x) { return static_cast<To>(x) * static_cast<To>(p); });
  }
}

template <class T>
void add_for(Table& table) {
  Kernels& kernels = table.of[dtype_of<T>];
#define BACKTAPE_UNARY(name, domain, read, value, gradient)                                   \
  add_unary<T, Domain::domain>(                                                               \
      kernels, Unary::name, []<class V>([[maybe_unused]] auto p, V x) -> V { return value; }, \
      []<class V>([[maybe_unused]] V p, V g, [[maybe_unused]] V read) -> V { return gradient; });
#include <backtape/autograd/cpu/formulas.inc>

  auto& binary = kernels.binary;
  binary[Binary::Add] = arithmetic<T>([](auto, auto a, auto b) { return wrapping(a) + wrapping(b); });
  binary[Binary::Sub] = arithmetic<T>([](auto, auto a, auto b) { return wrapping(a) - wrapping(b); });
  binary[Binary::Mul] = arithmetic<T>([](auto, auto a, auto b) { return wrapping(a) * wrapping(b); });
  binary[Binary::Minimum] = arithmetic<T>([](auto, auto a, auto b) { return minimum(a, b); });
  binary[Binary::Maximum] = arithmetic<T>([](auto, auto a, auto b) { return maximum(a, b); });
  binary[Binary::Fmod] = arithmetic<T>([](auto, auto a, auto b) { return truncated_remainder(a, b); });
  binary[Binary::Remainder] = arithmetic<T>([](auto, auto a, auto b) {
    const auto rest = truncated_remainder(a, b);
    return where(b < 0, where(rest > 0, wrapping(rest) + wrapping(b), wrapping(rest)),
                 where(rest < 0, wrapping(rest) + wrapping(b), wrapping(rest)));
  });
  if constexpr (std::floating_point<T>) {
    binary[Binary::Atan2] = arithmetic<T>([](auto, auto a, auto b) { return libm::atan2(a, b); });
    binary[Binary::LogAddExp] =
        arithmetic<T>([](auto, auto a, auto b) { return maximum(a, b) + log1p(exp(where(a == b, 0, -abs(a - b)))); });
    kernels.lerp = arithmetic<T, 3>([](auto, auto start, auto end, auto weight) {
      return where(weight >= 0.5, end, start) + where(weight >= 0.5, weight - 1, weight) * (end - start);
    });
    binary[Binary::Div] = arithmetic<T>([](auto, auto a, auto b) { return a / b; });
    binary[Binary::Pow] =
        kIsSingle<T> ? power_of_floats : elementwise<T, T, T>([](double, double a, double b) { return ::pow(a, b); });
  } else {
    binary[Binary::Pow] = arithmetic<T>([](double, int64_t a, int64_t b) { return power(a, b); });
  }
  binary[Binary::Eq] = elementwise<bool, T, T>([](double, auto a, auto b) { return a == b; });
  binary[Binary::Ne] = elementwise<bool, T, T>([](double, auto a, auto b) { return a != b; });
  binary[Binary::Lt] = elementwise<bool, T, T>([](double, auto a, auto b) { return a < b; });
  binary[Binary::Le] = elementwise<bool, T, T>([](double, auto a, auto b) { return a <= b; });
  kernels.clamp =
      arithmetic<T, 3>([](auto, auto x, auto low, auto high) { return where(x < low, low, where(x > high, high, x)); });
  kernels.where = elementwise<T, bool, T, T>([](double, uint8_t pick, auto a, auto b) { return pick != 0 ? a : b; });

  add_cast<T, bool>(kernels);
  add_cast<T, uint8_t>(kernels);
  add_cast<T, int64_t>(kernels);
  add_cast<T, float>(kernels);
  add_cast<T, double>(kernels);
}

}  // namespace

void add_elementwise(Table& table) {
  add_for<bool>(table);
  add_for<uint8_t>(table);
  add_for<int64_t>(table);
  add_for<float>(table);
  add_for<double>(table);
  table.of[kUInt8].scale_to[kFloat32] = scale_bytes;
}

}  // namespace backtape::kernels::BACKTAPE_ISA
