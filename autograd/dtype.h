#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

namespace backtape {

using std::int64_t;

/// Element types, in the order of promotion: an op on two types gives the later one.
enum class DType : std::uint8_t { Bool, UInt8, Int64, Float32, Float64 };
inline constexpr int kDTypeCount = 5;

/// LibTorch's spellings of the types.
inline constexpr DType kBool = DType::Bool;
inline constexpr DType kUInt8 = DType::UInt8;
inline constexpr DType kInt64 = DType::Int64;
inline constexpr DType kFloat32 = DType::Float32;
inline constexpr DType kFloat64 = DType::Float64;

/// Whether tensors of the type can have gradients.
constexpr bool is_floating(DType type) { return type >= kFloat32; }

/// Bytes in one element.
constexpr int64_t element_size(DType type) {
  if (type <= kUInt8) return 1;
  return type == kFloat32 ? 4 : 8;
}

/// The C++ types that tensors store.
template <class T>
concept Element = std::same_as<T, bool> || std::same_as<T, std::uint8_t> || std::same_as<T, int64_t> ||
                  std::same_as<T, float> || std::same_as<T, double>;

/// Any built-in number.
template <class T>
concept Number = std::is_arithmetic_v<T>;

/// The element type that holds a C++ number.
template <Number T>
inline constexpr DType dtype_of = [] {
  if (std::same_as<T, bool>) return kBool;
  if (std::same_as<T, std::uint8_t>) return kUInt8;
  if (std::integral<T>) return kInt64;
  return std::same_as<T, float> ? kFloat32 : kFloat64;
}();

/// Calls `function.operator()<T>()` with the C++ type that `type` stands for.
template <class Function>
decltype(auto) with_type(DType type, Function&& function) {
  switch (type) {
    case kBool: return function.template operator()<bool>();
    case kUInt8: return function.template operator()<std::uint8_t>();
    case kInt64: return function.template operator()<int64_t>();
    case kFloat32: return function.template operator()<float>();
    default: return function.template operator()<double>();
  }
}

/// "float32" and so on.
const char* to_string(DType type);

}  // namespace backtape
