#include <backtape/autograd/cpu/simd/pack.h>

#include <cfloat>

namespace backtape::kernels::BACKTAPE_ISA {
namespace {

/// The moments of a weight without gradient decay toward subnormal numbers, on which many processors
/// are a hundred times slower. They are cut to zero just before they get there.
template <class T>
HWY_INLINE Pack<T> flushed(Pack<T> moment) {
  return where(abs(moment) < 1024 * (sizeof(T) == 4 ? FLT_MIN : DBL_MIN), 0, moment);
}

template <class T, UpdateRule kRule>
[[gnu::flatten]] void update_weights(const Update& update, int64_t begin, int64_t end) {
  using P = Pack<T>;
  T* const weights = static_cast<T*>(update.weights);
  const T* const gradient = static_cast<const T*>(update.gradient);
  T* const first = static_cast<T*>(update.first_moment);
  T* const second = static_cast<T*>(update.second_moment);
  const UpdateOptions& options = update.options;
  const bool decays = options.weight_decay != 0;
  const bool nesterov = options.nesterov;
  const P lr = options.lr;
  const P weight_decay = options.weight_decay;
  const P shrink = options.shrink;
  const P beta1 = options.beta1;
  const P beta2 = options.beta2;
  const P gradient_share = options.gradient_share;
  const P square_share = 1 - options.beta2;
  const P second_scale = options.second_scale;
  const P eps = options.eps;

  for_each_pack<T>(end - begin, [&](int64_t offset, int64_t lanes) {
    const int64_t i = begin + offset;
    const P weight = P::load(weights + i, lanes);
    P step = P::load(gradient + i, lanes);
    if (decays) step = mul_add(weight_decay, weight, step);
    P spread = 1;
    if constexpr (kRule != UpdateRule::Sgd) {
      const P square = flushed(mul_add(beta2, P::load(second + i, lanes), square_share * step * step));
      square.store(second + i, lanes);
      spread = mul_add(sqrt(square), second_scale, eps);
    }
    if constexpr (kRule == UpdateRule::RmsProp) step = step / spread;
    if (first != nullptr) {
      const P moment = flushed(mul_add(beta1, P::load(first + i, lanes), gradient_share * step));
      moment.store(first + i, lanes);
      step = nesterov ? mul_add(beta1, moment, step) : moment;
    }
    if constexpr (kRule == UpdateRule::Adam) step = step / spread;
    mul_add(-lr, step, weight * shrink).store(weights + i, lanes);
  });
}

template <class T>
void add_updates_for(Kernels& kernels) {
  kernels.update[UpdateRule::Sgd] = update_weights<T, UpdateRule::Sgd>;
  kernels.update[UpdateRule::RmsProp] = update_weights<T, UpdateRule::RmsProp>;
  kernels.update[UpdateRule::Adam] = update_weights<T, UpdateRule::Adam>;
}

}  // namespace

void add_updates(Table& table) {
  add_updates_for<float>(table.of[kFloat32]);
  add_updates_for<double>(table.of[kFloat64]);
}

}  // namespace backtape::kernels::BACKTAPE_ISA
