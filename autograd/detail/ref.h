#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

namespace backtape::detail {

/// The first base of objects that a Ref owns.
struct Counted {
  std::atomic<std::uint32_t> references{1};
};

// The types that a Ref can own. It needs only their names.
class Entry;
struct StorageLifetime;
struct Storage;
struct TensorImpl;
struct Wrapper;
void destroy(Counted* object, std::type_identity<Entry> type);
void destroy(Counted* object, std::type_identity<StorageLifetime> type);
void destroy(Counted* object, std::type_identity<Storage> type);
void destroy(Counted* object, std::type_identity<TensorImpl> type);
void destroy(Counted* object, std::type_identity<Wrapper> type);

/// An owning pointer whose count lives in the object: one word, and no allocation of its own.
template <class T>
class Ref {
 public:
  Ref() = default;
  /// Takes over one existing reference.
  explicit Ref(T* object) : object_(object) {}
  Ref(const Ref& other) : object_(other.object_) {
    if (object_ != nullptr) object_->references.fetch_add(1, std::memory_order_relaxed);
  }
  Ref(Ref&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    // A sole owner needs no atomic write: no other thread can reach the count.
    if (object_ != nullptr && (unique() || object_->references.fetch_sub(1, std::memory_order_acq_rel) == 1)) {
      destroy(object_, std::type_identity<T>());
    }
  }

  /// Adds a reference.
  static Ref share(T* object) {
    if (object != nullptr) object->references.fetch_add(1, std::memory_order_relaxed);
    return Ref(object);
  }

  T* get() const { return static_cast<T*>(object_); }
  T* operator->() const { return get(); }
  explicit operator bool() const { return object_ != nullptr; }
  bool unique() const { return object_->references.load(std::memory_order_acquire) == 1; }
  /// Gives up the pointer without dropping its reference.
  void release() { object_ = nullptr; }

 private:
  Counted* object_ = nullptr;
};

}  // namespace backtape::detail
