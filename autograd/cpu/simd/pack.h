#pragma once

// A SIMD vector with the arithmetic of a number. The files of this folder are compiled once for each
// instruction set, in the namespace BACKTAPE_ISA, and so use no inline code that another set could share.

#include <backtape/autograd/cpu/table.h>

#include <hwy/highway.h>

namespace backtape::kernels::BACKTAPE_ISA {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }
constexpr int64_t steps(int64_t count, int64_t step) { return (count + step - 1) / step; }

/// Copies fewer than 2 × kPiece elements as two pieces, which may overlap.
template <int64_t kPiece, class T>
HWY_INLINE void copy_few(int64_t count, T* to, const T* from) {
  if (count >= kPiece) {
    __builtin_memcpy(to, from, kPiece * sizeof(T));
    if (kPiece > 1) __builtin_memcpy(to + count - kPiece, from + count - kPiece, kPiece * sizeof(T));
  } else if constexpr (kPiece > 1) {
    copy_few<kPiece / 2>(count, to, from);
  }
}

template <class T>
struct Mask;

template <class T>
struct Pack {
  using Tag = hn::ScalableTag<T>;
  using Vector = hn::Vec<Tag>;
  static constexpr int64_t kLanes = sizeof(Vector) / sizeof(T);
  // Elsewhere masked moves are emulated, and touch other lanes too. AMD's AVX2 store takes a dozen cycles.
  static constexpr bool kHasMaskedLoads = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;
  static constexpr bool kHasMaskedStores = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3;

  Vector raw;

  Pack() = default;
  HWY_INLINE Pack(Vector vector) : raw(vector) {}
  HWY_INLINE Pack(double value) : raw(hn::Set(Tag(), static_cast<T>(value))) {}

  static HWY_INLINE Pack splat(T value) { return hn::Set(Tag(), value); }
  static HWY_INLINE Pack from_integers(hn::Vec<hn::Rebind<int32_t, Tag>> whole) {
    if constexpr (sizeof(T) == 4) {
      return hn::ConvertTo(Tag(), whole);
    } else {
      return hn::PromoteTo(Tag(), whole);
    }
  }
  static HWY_INLINE Mask<T> first(int64_t count) { return {hn::FirstN(Tag(), static_cast<size_t>(count))}; }
  static HWY_INLINE Pack load(const T* from) { return hn::LoadU(Tag(), from); }
  HWY_INLINE void store(T* to) const { hn::StoreU(raw, Tag(), to); }

  /// Loads the first `count` lanes, and zeroes the others.
  static HWY_INLINE Pack load(const T* from, int64_t count) {
    if (count >= kLanes) return load(from);
    if constexpr (kHasMaskedLoads) return hn::MaskedLoad(first(count).raw, Tag(), from);
    T lanes[kLanes] = {};
    copy_few<kLanes / 2>(count, lanes, from);
    return load(lanes);
  }

  HWY_INLINE void store(T* to, int64_t count) const {
    if (count >= kLanes) return store(to);
    if constexpr (kHasMaskedStores) return hn::BlendedStore(raw, first(count).raw, Tag(), to);
    T lanes[kLanes];
    store(lanes);
    copy_few<kLanes / 2>(count, to, lanes);
  }

  HWY_INLINE T first_lane() const { return hn::GetLane(raw); }
  /// The sum or the largest of the lanes, in every lane.
  HWY_INLINE Pack lane_sum() const { return hn::SumOfLanes(Tag(), raw); }
  HWY_INLINE Pack lane_max() const { return hn::MaxOfLanes(Tag(), raw); }

  friend HWY_INLINE Pack operator+(Pack a, Pack b) { return hn::Add(a.raw, b.raw); }
  friend HWY_INLINE Pack operator-(Pack a, Pack b) { return hn::Sub(a.raw, b.raw); }
  friend HWY_INLINE Pack operator*(Pack a, Pack b) { return hn::Mul(a.raw, b.raw); }
  friend HWY_INLINE Pack operator/(Pack a, Pack b) { return hn::Div(a.raw, b.raw); }
  friend HWY_INLINE Pack operator-(Pack a) { return hn::Neg(a.raw); }
  friend HWY_INLINE Mask<T> operator==(Pack a, Pack b) { return {hn::Eq(a.raw, b.raw)}; }
  friend HWY_INLINE Mask<T> operator<(Pack a, Pack b) { return {hn::Lt(a.raw, b.raw)}; }
  friend HWY_INLINE Mask<T> operator<=(Pack a, Pack b) { return {hn::Le(a.raw, b.raw)}; }
  friend HWY_INLINE Mask<T> operator>(Pack a, Pack b) { return b < a; }
  friend HWY_INLINE Mask<T> operator>=(Pack a, Pack b) { return b <= a; }
  friend HWY_INLINE Pack mul_add(Pack a, Pack b, Pack c) { return hn::MulAdd(a.raw, b.raw, c.raw); }
  friend HWY_INLINE Pack abs(Pack x) { return hn::Abs(x.raw); }
  friend HWY_INLINE Pack sqrt(Pack x) { return hn::Sqrt(x.raw); }
  friend HWY_INLINE Pack floor(Pack x) { return hn::Floor(x.raw); }
  friend HWY_INLINE Pack round(Pack x) { return hn::Round(x.raw); }
  friend HWY_INLINE Pack trunc(Pack x) { return hn::Trunc(x.raw); }
  /// The larger of two, where it does not matter what becomes of NaN.
  friend HWY_INLINE Pack quick_max(Pack a, Pack b) { return hn::Max(a.raw, b.raw); }
};

template <class T>
struct Mask {
  using Tag = hn::ScalableTag<T>;
  hn::Mask<Tag> raw;

  HWY_INLINE bool all() const { return hn::AllTrue(Tag(), raw); }
  /// One bit for each lane.
  HWY_INLINE uint64_t bits() const {
    uint8_t bytes[8];
    hn::StoreMaskBits(Tag(), raw, bytes);
    return Pack<T>::kLanes > 8 ? bytes[0] | bytes[1] << 8 : bytes[0];
  }
  friend HWY_INLINE Mask operator&(Mask a, Mask b) { return {hn::And(a.raw, b.raw)}; }
  friend HWY_INLINE Mask operator|(Mask a, Mask b) { return {hn::Or(a.raw, b.raw)}; }
  friend HWY_INLINE Mask operator!(Mask a) { return {hn::Not(a.raw)}; }
  friend HWY_INLINE Pack<T> where(Mask mask, Pack<T> a, Pack<T> b) { return hn::IfThenElse(mask.raw, a.raw, b.raw); }
};

/// Stops the compiler from loading a value again for each use, which would double a tile's loads.
template <class T>
HWY_INLINE Pack<T> in_register(Pack<T> x) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3
  asm("" : "+v"(x.raw.raw));
#endif
  return x;
}

// The same words for single numbers, so that one formula serves integers too.
template <class A, class B>
HWY_INLINE auto where(bool condition, A a, B b) {
  return condition ? a : b;
}
HWY_INLINE int64_t abs(int64_t x) { return x < 0 ? static_cast<int64_t>(0 - static_cast<uint64_t>(x)) : x; }
HWY_INLINE int64_t floor(int64_t x) { return x; }
HWY_INLINE int64_t round(int64_t x) { return x; }
HWY_INLINE int64_t trunc(int64_t x) { return x; }

template <class V>
HWY_INLINE V sign(V x) {
  return where(x > 0, 1, where(x < 0, -1, x));
}

/// These two pass NaN on from either side.
template <class V>
HWY_INLINE V maximum(V a, V b) {
  return where(a == a, where(a >= b, a, b), a);
}
template <class V>
HWY_INLINE V minimum(V a, V b) {
  return where(a == a, where(a <= b, a, b), a);
}

/// Calls `body(index, lanes)` for each vector of [0, count). A shorter last vector goes through the
/// same arithmetic as the others, so an element's result does not depend on its place.
template <class T, class Body>
HWY_INLINE void for_each_pack(int64_t count, const Body& body) {
  constexpr int64_t kLanes = Pack<T>::kLanes;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}

/// The sum of `term(index, lanes)` over a row, in every lane. Stretches keep a long float32 sum accurate.
template <class T, class Term>
HWY_INLINE Pack<T> row_sum(int64_t columns, const Term& term) {
  constexpr int64_t kStretch = 4096;
  Pack<T> total = 0;
  for (int64_t start = 0; start < columns; start += kStretch) {
    Pack<T> part = 0;
    for_each_pack<T>(smaller(kStretch, columns - start), [&](int64_t i, int64_t lanes) {
      const Pack<T> value = term(start + i, lanes);
      part = part + (lanes == Pack<T>::kLanes ? value : where(Pack<T>::first(lanes), value, 0));
    });
    total = total + part;
  }
  return total.lane_sum();
}

template <class T>
void copy_block(int64_t rows, int64_t columns, Block to, Block from);

// Each file adds its kernels to the table.
void add_elementwise(Table& table);
void add_copies(Table& table);
void add_reductions(Table& table);
void add_products(Table& table);
void add_softmax(Table& table);
void add_windows(Table& table);
void add_normalizations(Table& table);
void add_cells(Table& table);
void add_winograd(Table& table);
void add_factorizations(Table& table);
void add_updates(Table& table);
void add_chains(Table& table);
void add_machine(Table& table);

}  // namespace backtape::kernels::BACKTAPE_ISA
