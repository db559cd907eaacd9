#include <backtape/autograd/ops/raw.h>
#include <backtape/autograd/ops/update.h>

namespace backtape {
namespace {

struct WaitingUpdate {
  void (*kernel)(const kernels::Update& update, int64_t begin, int64_t end);
  kernels::Update update;
  Tensor gradient;  // which may be a copy
  int64_t first;    // among the elements of all
};

struct Pass {
  void run() const {
    parallel_for(elements, cycles, [&](int64_t begin, int64_t end) {
      for (auto one = std::ranges::upper_bound(waiting, begin, {}, &WaitingUpdate::first) - 1;
           one != waiting.end() && one->first < end; ++one) {
        one->kernel(one->update, std::max<int64_t>(begin - one->first, 0),
                    std::min(end - one->first, one->gradient.numel()));
      }
    });
  }

  pool::Vector<WaitingUpdate> waiting;
  int64_t elements = 0;
  int64_t cycles = 0;
};

constinit thread_local Pass* pass = nullptr;

}  // namespace

void in_one_pass(const std::function<void()>& updates) {
  Pass own;
  try {
    const detail::Override collecting(pass, &own);
    updates();
  } catch (...) {
    own.run();  // their steps have been counted
    throw;
  }
  own.run();
}

void fused_update_(const Input& weights, const Tensor& gradient, const Tensor& first_moment,
                   const Tensor& second_moment, const UpdateOptions& options) {
  using namespace detail;
  const OpScope scope("fused_update_", weights.where);
  require(!is_wrapped(weights) && !is_wrapped(gradient) && !is_wrapped(first_moment) && !is_wrapped(second_moment),
          "a transform cannot follow it; write the update in other ops");
  const auto memory_of = [&](const Tensor& x) -> void* {
    if (!x.defined()) return nullptr;
    if (x.dtype() != weights.dtype()) require_same_floating(weights, x);
    require(x.shape() == weights.shape() &&
                (x.is_contiguous() ? weights.is_contiguous() : x.strides() == weights.strides()),
            "a {} tensor with strides {} does not fit weights of {} with {}", x.shape(), x.strides(), weights.shape(),
            weights.strides());
    return data(x);
  };
  require_floating(weights);
  require(is_dense(weights), "the {} weights have gaps or repeats in memory", weights.shape());
  const bool is_aligned = gradient.strides() == weights.strides() || gradient.shape() != weights.shape();
  const Tensor aligned = is_aligned ? gradient : allocate_as(weights, gradient.dtype());
  if (!is_aligned) copy_into(aligned, gradient);
  const kernels::Update update{memory_of(weights), memory_of(aligned), memory_of(first_moment),
                               memory_of(second_moment), options};
  using kernels::UpdateRule;
  const UpdateRule rule = !second_moment.defined() ? UpdateRule::Sgd
                          : options.divides_first  ? UpdateRule::RmsProp
                                                   : UpdateRule::Adam;
  const auto kernel = kernels::of(weights.dtype()).update[rule];
  begin_change(weights);
  const int64_t cycles = weights.numel() * (second_moment.defined() ? 3 : 1) / 2;
  // A large tensor is shared out by itself, so that each thread keeps the part that it has in the products. So is one
  // whose memory another parameter could share.
  const bool is_large = cycles >= kCyclesPerShare * 2 * get_num_threads();
  if (pass == nullptr || !options.may_wait || is_large || weights.impl().storage->borrowed ||
      !weights.impl().storage.unique()) {
    return parallel_for(weights.numel(), cycles, [=](int64_t begin, int64_t end) { kernel(update, begin, end); });
  }
  if (pass->waiting.empty()) pass->waiting.reserve(32);
  pass->waiting.push_back({kernel, update, aligned, std::exchange(pass->elements, pass->elements + weights.numel())});
  pass->cycles += cycles;
}

}  // namespace backtape
