#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

namespace backtape::detail {

/// The base of objects that a Ref owns. Each such type has a static `destroy(T*)`.
struct Counted {
  std::atomic<std::uint32_t> references{1};
};

/// An owning pointer whose count lives in the object: one word, and no allocation of its own.
template <class T>
class Ref {
 public:
  Ref() = default;
  /// Takes over one existing reference.
  explicit Ref(T* object) : object_(object) {}
  Ref(const Ref& other) : Ref(share(other.object_)) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    // A sole owner needs no atomic write: no other thread can reach the count.
    if (object_ != nullptr && (unique() || object_->references.fetch_sub(1, std::memory_order_acq_rel) == 1)) {
      T::destroy(object_);
    }
  }

  /// Adds a reference.
  static Ref share(T* object) {
    if (object != nullptr) object->references.fetch_add(1, std::memory_order_relaxed);
    return Ref(object);
  }

  T* get() const { return object_; }
  T* operator->() const { return object_; }
  explicit operator bool() const { return object_ != nullptr; }
  bool unique() const { return object_->references.load(std::memory_order_acquire) == 1; }
  /// Gives up the pointer without dropping its reference.
  T* release() { return std::exchange(object_, nullptr); }

 private:
  T* object_ = nullptr;
};

}  // namespace backtape::detail
