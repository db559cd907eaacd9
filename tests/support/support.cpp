#include "tests/support/support.h"

#include <backtape/data/files.h>

#include <unistd.h>
#include <zlib.h>

#include <bit>
#include <fstream>

namespace backtape {

testing::AssertionResult matches(const Tensor& found, const Tensor& expected, double tolerance) {
  if (!found.defined()) return testing::AssertionFailure() << "the tensor is undefined";
  if (found.shape() != expected.shape()) {
    return testing::AssertionFailure() << fmt::format("the shape is {}, not {}", found.shape(), expected.shape());
  }
  const std::vector<double> ours = found.to_vector<double>();
  const std::vector<double> theirs = expected.to_vector<double>();
  const double* a = ours.data();
  for (const double* b = theirs.data(); b != theirs.data() + theirs.size(); ++a, ++b) {
    if (*a == *b || (std::isnan(*a) && std::isnan(*b))) continue;
    if (std::isfinite(*b) && std::abs(*a - *b) <= tolerance * std::max(1.0, std::abs(*b))) continue;
    return testing::AssertionFailure() << fmt::format("element {} of {} is {}, not {}", a - ours.data(), found.shape(),
                                                      *a, *b);
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult identical(const Tensor& found, const Tensor& expected) {
  if (auto same = matches(found, expected, 0); !same) return same;
  if (found.dtype() != expected.dtype()) {
    return testing::AssertionFailure() << fmt::format("the type is {}, not {}", found.dtype(), expected.dtype());
  }
  return testing::AssertionResult(data::bytes_of(found.contiguous()) == data::bytes_of(expected.contiguous()))
         << "the bits differ";
}

testing::AssertionResult identical(const data::NamedTensors& found, const data::NamedTensors& expected) {
  if (found.size() != expected.size()) return testing::AssertionFailure() << "the names differ";
  for (const auto& [name, values] : expected) {
    if (!found.contains(name)) return testing::AssertionFailure() << name << " is missing";
    if (auto same = identical(found.at(name), values); !same) return same << " in " << name;
  }
  return testing::AssertionSuccess();
}

std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return {};
}

TempFolder::TempFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "backtape-XXXXXX";
  require(mkdtemp(pattern.data()) != nullptr, "cannot make {}", pattern);
  path = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

std::string TempFolder::write(const std::string& name, std::string_view contents) const {
  std::filesystem::create_directories((path / name).parent_path());
  std::ofstream(path / name, std::ios::binary) << contents;
  return path / name;
}

std::string contents_of(const std::string& path) {
  return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}

std::string gzipped(std::string_view bytes) {
  const TempFolder folder;
  gzFile file = gzopen((folder / "packed").c_str(), "wb");
  gzwrite(file, bytes.data(), static_cast<unsigned>(bytes.size()));
  gzclose(file);
  return contents_of(folder / "packed");
}

std::string idx_bytes(const Tensor& array, std::uint8_t code) {
  std::string bytes = {0, 0, static_cast<char>(code), static_cast<char>(array.dim())};
  const auto put = [&](std::uint64_t bits, int size) {
    while (size-- > 0) bytes += static_cast<char>(bits >> 8 * size);
  };
  for (const int64_t size : array.shape()) put(size, 4);
  for (const double value : array.to_vector<double>()) {
    if (code == 0x0D) put(std::bit_cast<std::uint32_t>(static_cast<float>(value)), 4);
    if (code == 0x0E) put(std::bit_cast<std::uint64_t>(value), 8);
    if (code < 0x0D) put(static_cast<int64_t>(value), code < 0x0B ? 1 : 2 * (code - 0x0A));
  }
  return bytes;
}

data::Batch bars(int64_t count, std::uint64_t seed, int64_t height, int64_t width) {
  Generator generator(seed);
  const Tensor labels = randperm(count, generator).to(kFloat32);
  const Tensor classes = (labels - 3 * floor(labels / 3)).to(kInt64);
  const Tensor is_bar = floor(arange(height) * 3 / height).reshape({1, -1, 1}) == classes.reshape({-1, 1, 1});
  const Tensor noise = randint(0, 56, {count, height, width}, generator);
  return {(noise + 200 * is_bar).to(kUInt8), classes};
}

std::string write_bars(const TempFolder& folder, int64_t height, int64_t width) {
  for (const auto& [name, count] : {std::pair("train", 330), {"t10k", 70}}) {
    const auto [pictures, labels] = bars(count, count, height, width);
    folder.write(fmt::format("bars/{}-images-idx3-ubyte", name), idx_bytes(pictures));
    folder.write(fmt::format("bars/{}-labels-idx1-ubyte", name), idx_bytes(labels));
  }
  return folder / "bars";
}

}  // namespace backtape
