#pragma once

#include <backtape/autograd/cpu/table.h>
#include <backtape/autograd/cpu/thread_pool.h>
#include <backtape/backtape.h>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>

// The tests live in the library's namespace, so that they read as its own code does.
namespace backtape {

using testing::HasSubstr;

/// The same shape, and elements within `tolerance`, relative to the larger of 1 and the expected one.
/// NaN matches NaN.
testing::AssertionResult matches(const Tensor& found, const Tensor& expected, double tolerance = 1e-5);
/// The same shape, type and bytes.
testing::AssertionResult identical(const Tensor& found, const Tensor& expected);
testing::AssertionResult identical(const data::NamedTensors& found, const data::NamedTensors& expected);

/// The message of the Error that `work` throws.
std::string error_of(const std::function<void()>& work);

#define EXPECT_MATCH(...) EXPECT_TRUE(matches(__VA_ARGS__))
#define EXPECT_ERROR(expression, text) EXPECT_THAT(error_of([&] { (void)(expression); }), HasSubstr(text))

inline Tensor leaf(const Literal& values, DType type = kFloat32) { return tensor(values, type).requires_grad_(); }

/// What `work` gives under a NoGradGuard.
inline Tensor unrecorded(const std::function<Tensor()>& work) {
  const NoGradGuard no_grad;
  return work();
}

/// Sets the thread count until the end of the scope.
class Threads {
 public:
  explicit Threads(int count) { set_num_threads(count); }
  Threads(const Threads&) = delete;
  ~Threads() { set_num_threads(before_); }

 private:
  int before_ = get_num_threads();
};

/// A folder that goes with the test.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  ~TempFolder();

  std::string operator/(const std::string& name) const { return path / name; }
  /// Writes a file, with any folders that lead to it, and returns its path.
  std::string write(const std::string& name, std::string_view contents) const;

  std::filesystem::path path;
};

std::string contents_of(const std::string& path);
std::string gzipped(std::string_view bytes);
/// An IDX file of the element type with the given code.
std::string idx_bytes(const Tensor& array, std::uint8_t code = 0x08);

/// Noisy 12 × 10 pictures in three classes, each with a bright bar of its own.
data::Batch bars(int64_t count, std::uint64_t seed, int64_t height = 12, int64_t width = 10);
/// Writes `bars` as the four files of MNIST, and returns their folder.
std::string write_bars(const TempFolder& folder, int64_t height = 12, int64_t width = 10);

inline constexpr const char* kFashionFolder = "/usr/share/datasets/fashion-mnist";

}  // namespace backtape
