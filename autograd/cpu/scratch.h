#pragma once

#include <cstddef>
#include <cstdint>

namespace backtape::kernels {

/// Working memory for one scope, from a stack that each thread keeps warm in its own cache.
class Scratch {
 public:
  /// Gives a thread that has no stack one, if there is memory for it. Without, it uses the pool.
  static void prepare() noexcept;

  explicit Scratch(std::int64_t bytes);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  void* data() const { return data_; }

 private:
  void* data_;
  std::size_t bytes_;
  bool on_stack_;
};

}  // namespace backtape::kernels
