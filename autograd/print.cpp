#include <backtape/autograd/entry.h>
#include <backtape/autograd/storage.h>
#include <backtape/autograd/wrapper.h>

#include <algorithm>
#include <cmath>
#include <ostream>

namespace backtape {
namespace {

constexpr int64_t kPrintedInFull = 1000;
constexpr int64_t kEdgeItems = 3;
constexpr std::size_t kLineWidth = 80;
constexpr std::string_view kOpening = "tensor(";

/// Lays a tensor out in two passes: the first finds one notation and width for the elements shown.
class Printer {
 public:
  explicit Printer(const Tensor& tensor) : tensor_(tensor) {
    visit(0, 0, [this](int64_t offset) { survey(value_at(offset)); });
    visit(0, 0, [this](int64_t offset) { width_ = std::max(width_, element(offset).size()); });
  }

  std::string text() {
    text_ = kOpening;
    visit(0, 0, [this](int64_t offset) { text_ += fmt::format("{:>{}}", element(offset), width_); });
    return text_;
  }

 private:
  double value_at(int64_t offset) const {
    return with_type(tensor_.dtype(), [&]<class T>() { return static_cast<double>(detail::data<T>(tensor_)[offset]); });
  }

  void survey(double value) {
    if (!std::isfinite(value) || value == 0) return;
    whole_ &= value == std::floor(value);
    scientific_ |= std::abs(value) >= 1e8 || std::abs(value) < 1e-4;
  }

  std::string element(int64_t offset) const {
    if (!is_floating(tensor_.dtype())) {
      return with_type(tensor_.dtype(), [&]<class T>() { return fmt::to_string(detail::data<T>(tensor_)[offset]); });
    }
    const double value = value_at(offset);
    if (std::isnan(value)) return "nan";
    if (scientific_) return fmt::format("{:.4e}", value);
    return whole_ && std::isfinite(value) ? fmt::format("{:.0f}.", value) : fmt::format("{:.4f}", value);
  }

  void separate(int64_t axis) {
    text_ += ',';
    const auto inner_axes = static_cast<std::size_t>(tensor_.dim() - axis - 1);
    const std::size_t column = text_.size() - (text_.rfind('\n') + 1);
    if (inner_axes == 0 && column + width_ + 2 <= kLineWidth) {
      text_ += ' ';
    } else {
      text_.append(std::max<std::size_t>(inner_axes, 1), '\n').append(kOpening.size() + axis + 1, ' ');
    }
  }

  void visit(int64_t axis, int64_t offset, const std::function<void(int64_t)>& show) {
    if (axis == tensor_.dim()) return show(offset);
    const int64_t size = tensor_.size(axis);
    text_ += '[';
    for (int64_t i = 0; i < size; ++i) {
      if (i > 0) separate(axis);
      if (tensor_.numel() > kPrintedInFull && size > 2 * kEdgeItems && i == kEdgeItems) {
        text_ += "...";
        i = size - kEdgeItems - 1;
      } else {
        visit(axis + 1, offset + i * tensor_.strides()[axis], show);
      }
    }
    text_ += ']';
  }

  const Tensor& tensor_;
  std::string text_;
  std::size_t width_ = 0;
  bool whole_ = true;
  bool scientific_ = false;
};

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "tensor(undefined)";
  detail::require_readable(tensor);
  std::string text = tensor.numel() == 0 ? fmt::format("tensor([], shape={}", tensor.shape()) : Printer(tensor).text();
  if (tensor.dtype() == kFloat64 || tensor.dtype() == kUInt8) text += fmt::format(", dtype={}", tensor.dtype());
  if (!tensor.is_leaf()) return text + fmt::format(", op={})", tensor.impl().edge.entry->name);
  return text + (tensor.requires_grad() ? ", requires_grad=true)" : ")");
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) { return stream << to_string(tensor); }

std::ostream& operator<<(std::ostream& stream, const Shape& shape) { return stream << to_string(shape); }
std::ostream& operator<<(std::ostream& stream, DType type) { return stream << to_string(type); }

}  // namespace backtape
