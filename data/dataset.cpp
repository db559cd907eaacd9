#include <backtape/autograd/ops.h>
#include <backtape/data/dataset.h>

#include <algorithm>
#include <cmath>

namespace backtape::data {

Dataset::Dataset(int64_t size, Fetch fetch) : size_(size), fetch_(std::move(fetch)) {
  require(size > 0, "Dataset: there are no examples");
}

Dataset::Dataset(const Tensor& x, const Tensor& y) : Dataset(x, y, {}) {}

Dataset::Dataset(const Tensor& x, const Tensor& y, Options options) : Dataset(x.dim() > 0 ? x.size(0) : 0, nullptr) {
  if (y.defined()) {
    require(y.dim() > 0 && y.size(0) == size_, "Dataset: inputs of shape {} have targets of {}", x.shape(), y.shape());
  }
  require(is_floating(options.dtype), "Dataset: inputs cannot become {}", options.dtype);
  const bool converts = x.dtype() == kUInt8 || options.scale != 1;
  const DType type = is_floating(x.dtype()) ? x.dtype() : options.dtype;
  fetch_ = [=, x = x.detach().contiguous(), y = y.defined() ? y.detach().contiguous() : y](const Tensor& rows) {
    return Batch{converts ? scaled_rows(x, rows, type, options.scale) : index_select(x, 0, rows),
                 y.defined() ? index_select(y, 0, rows) : y};
  };
}

Dataset Dataset::subset(const Tensor& rows) const {
  return {rows.numel(), [fetch = fetch_, chosen = checked_indices(rows, size_, "row")](const Tensor& picks) {
            return fetch(index_select(chosen, 0, picks));
          }};
}

HoldOut::HoldOut(int64_t count, double fraction, std::uint64_t seed) {
  require(fraction > 0 && fraction < 1, "the share to hold out must lie between 0 and 1, and is {}", fraction);
  require(count >= 2, "cannot hold out a part of {} example", count);
  Generator generator(seed);
  const Tensor order = randperm(count, generator);
  const int64_t cut = std::clamp<int64_t>(std::llround(static_cast<double>(count) * fraction), 1, count - 1);
  held_out = sort(slice(order, 0, 0, cut)).values;
  kept = sort(slice(order, 0, cut)).values;
}

}  // namespace backtape::data
