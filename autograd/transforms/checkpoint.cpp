#include <backtape/autograd/ops/random.h>
#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/saved.h>
#include <backtape/autograd/shard.h>
#include <backtape/autograd/transforms/checkpoint.h>

namespace backtape {
namespace {

size_t fingerprint(const Tensor& value) {
  const Tensor plain = detail::row_major(value);
  return std::hash<std::string_view>()({detail::data<char>(plain), static_cast<size_t>(plain.nbytes())});
}

/// Lives as long as any rule that may ask it for a saved value.
class Recomputation : public detail::SavedTensorHooks, public std::enable_shared_from_this<Recomputation> {
 public:
  Recomputation(TensorFunction function, const Tensors& inputs) : function_(std::move(function)) {
    for (const Tensor& input : inputs) inputs_.emplace_back(Saved(input.detach()), input.requires_grad());
  }

  Tensor run_first(const Tensors& inputs) {
    const detail::Override keeping(detail::context.saved_tensor_hooks, this);
    Tensor result = function_(inputs);
    fingerprint_ = fingerprint(result);
    for (const auto& weak : slots_) {
      if (const auto slot = weak.lock()) *slot = {};
    }
    has_values_ = false;
    return result;
  }

  std::function<Tensor()> pack(Saved elements) override {
    // Each rule owns its slots, so recomputed values go one by one as backward passes. They are full while the
    // function runs, since it may take a gradient itself.
    auto slot = std::make_shared<Saved>(elements);
    if (is_running_again_) {
      if (const auto first = filled_ < slots_.size() ? slots_[filled_].lock() : nullptr) *first = std::move(elements);
      ++filled_;
    } else {
      slots_.push_back(slot);
    }
    return [self = shared_from_this(), slot] {
      if (!self->has_values_ && !self->is_running_again_) self->run_again();
      const NoGradGuard without_history;
      return **slot;
    };
  }

 private:
  void run_again() {
    Tensors inputs;
    for (const auto& [saved, wanted] : inputs_) inputs.push_back(saved->detach().requires_grad_(wanted));
    const GradModeGuard recording(true);
    const detail::Override untransformed(detail::context.transform, nullptr);
    const detail::Override keeping(detail::context.saved_tensor_hooks, this);
    const detail::Override again(detail::context.recomputing, true);
    const detail::Override same_draws(default_generator(), generator_);
    Generator alone;
    const detail::Override same_masks(detail::context.shard != nullptr ? detail::context.shard->generator : alone,
                                      shards_generator_);
    const detail::Override running(is_running_again_, true);
    filled_ = 0;
    require(fingerprint(function_(inputs)) == fingerprint_ && filled_ == slots_.size(),
            "the function in a checkpoint gave another result when it ran again; did its weights or mode change, "
            "or does it draw from a Generator of its own?");
    has_values_ = true;
  }

  TensorFunction function_;
  std::vector<std::pair<Saved, bool>> inputs_;
  Generator generator_ = default_generator();
  Generator shards_generator_ = detail::context.shard != nullptr ? detail::context.shard->generator : Generator();
  size_t fingerprint_ = 0;
  std::vector<std::weak_ptr<Saved>> slots_;
  size_t filled_ = 0;
  bool has_values_ = true;
  bool is_running_again_ = false;
};

}  // namespace

Tensor checkpoint(const TensorFunction& function, const Tensors& inputs) {
  if (!is_grad_enabled() || is_transforming()) return function(inputs);
  return std::make_shared<Recomputation>(function, inputs)->run_first(inputs);
}

Tensor checkpoint(const TensorFunction& function, const Tensor& input) { return checkpoint(function, Tensors{input}); }

}  // namespace backtape
