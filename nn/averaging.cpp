#include <backtape/autograd/ops.h>
#include <backtape/nn/averaging.h>

#include <algorithm>

namespace backtape::nn {

void update_average(Module& average, const Module& model, int64_t count, const AveragingOptions& options) {
  const double decay = options.decay.value_or(static_cast<double>(count) / static_cast<double>(count + 1));
  require(decay >= 0 && decay <= 1, "AveragedModel: the decay must lie in [0, 1], and is {}", decay);
  const StateDict kept = average.state_dict();
  const StateDict present = model.state_dict();
  const auto fits = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.shape() == b.second.shape();
  };
  require(std::ranges::equal(kept, present, fits), "AveragedModel: the model has other tensors than its average");
  // Tensors are known by their memory, so that a tied one is updated once.
  std::set<const void*> parameters;
  std::set<const void*> done;
  for (const Tensor& parameter : average.parameters()) parameters.insert(parameter.data_ptr());
  for (const auto& [name, mean] : kept) {
    if (!done.insert(mean.data_ptr()).second) continue;
    const bool is_averaged =
        count > 0 && is_floating(mean.dtype()) && (options.use_buffers || parameters.contains(mean.data_ptr()));
    const Tensor value = present.at(name).to(mean.dtype());
    mean.copy_(is_averaged ? lerp(mean, value, 1 - decay) : value);
  }
}

}  // namespace backtape::nn
