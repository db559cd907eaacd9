// A convolution is a product of [windows, taps] and [taps, outputs], whose first factor is read in
// place through two tables of offsets. The result and both gradients are each other's transposes.

#include <backtape/autograd/cpu/product.h>
#include <backtape/autograd/cpu/scratch.h>
#include <backtape/autograd/cpu/winograd.h>
#include <backtape/autograd/ops/arithmetic.h>
#include <backtape/autograd/ops/convolution.h>
#include <backtape/autograd/ops/logic.h>
#include <backtape/autograd/ops/reductions.h>
#include <backtape/autograd/ops/window.h>

#include <algorithm>
#include <cstring>

namespace backtape {
namespace {

using namespace detail;

/// The shapes of one convolution, and its three products.
class Convolution {
 public:
  Convolution(const Shape& input, const Shape& weight, const ConvOptions& options)
      : input_(input),
        weight_(weight),
        groups_(options.groups),
        window_(window_over(input, {weight[2], weight[3]}, options.stride, options.padding, options.dilation)),
        padded_{input[0], input[1], input[2] + 2 * options.padding.down, input[3] + 2 * options.padding.across} {}

  Tensor result(const Tensor& x, const Tensor& weight, const Tensor& bias) const {
    const DType type = x.dtype();
    const Tensor images = padded(x);
    const Tensor factors = in_order(weight, weight_order());
    const Tensor addend = bias.defined() ? row_major(bias) : bias;
    Tensor out = allocate_images({input_[0], outputs(), window_.result[0], window_.result[1]}, type);
    const Offsets windows = window_offsets(input_[0], images.strides());
    const Offsets taps = tap_offsets(weight_[1], images.strides());
    if (is_depthwise()) {
      const kernels::MapKernel add = kernels::of(type).binary[kernels::Binary::Add];
      parallel_for(std::ssize(windows), out.numel() * depth() / 4, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          std::byte* const pixel = at(out, i * outputs());
          kernels::of(type).weighted_sum({at(images, windows[i]), taps.data(), depth(), outputs()}, data(factors),
                                         pixel);
          if (bias.defined()) add(outputs(), pixel, std::array<const void*, 2>{pixel, data(addend)}.data(), 0);
        }
      });
      return out;
    }
    for (int64_t group = 0; group < groups_; ++group) {
      const int64_t first = group * group_outputs();
      kernels::multiply(type, {.m = std::ssize(windows),
                               .n = group_outputs(),
                               .k = depth(),
                               .a = {at(images, group * weight_[1] * images.strides()[1])},
                               .b = {at(factors, first), outputs()},
                               .c = {at(out, first), outputs()},
                               .bias = bias.defined() ? at(addend, first) : nullptr,
                               .row_offsets = windows.data(),
                               .column_offsets = taps.data()});
    }
    return out;
  }

  Tensor weight_gradient(const Tensor& x, const Tensor& grad) const {
    const DType type = x.dtype();
    const Tensor images = padded(x);
    const Tensor upstream = in_order(grad, channels_last());
    const Offsets windows = window_offsets(input_[0], images.strides());
    const Offsets taps = tap_offsets(weight_[1], images.strides());
    Tensor out = allocate(weight_, strides_in_order(weight_, weight_order()), type);
    if (is_depthwise() && !windows.empty()) {
      constexpr int64_t kStretch = 256;
      const int64_t stretches = ceil_div(std::ssize(windows), kStretch);
      const Tensor partials = allocate({stretches, out.numel()}, type);
      parallel_for(stretches, upstream.numel() * depth() / 4, [&](int64_t begin, int64_t end) {
        for (int64_t task = begin * depth(); task < end * depth(); ++task) {
          const int64_t first = task / depth() * kStretch;
          const kernels::Runs runs{at(images, taps[task % depth()]), &windows[first],
                                   std::min(kStretch, std::ssize(windows) - first), outputs()};
          kernels::of(type).weighted_sum(runs, at(upstream, first * outputs()), at(partials, task * outputs()));
        }
      });
      kernels::reduce(kernels::Reduction::Sum, type, 1, stretches, out.numel(), data(partials), data(out));
      return out;
    }
    for (int64_t group = 0; group < groups_; ++group) {
      const int64_t first = group * group_outputs();
      kernels::multiply(type, {.m = depth(),
                               .n = group_outputs(),
                               .k = std::ssize(windows),
                               .a = {at(images, group * weight_[1] * images.strides()[1]), 1, 0},
                               .b = {at(upstream, first), outputs()},
                               .c = {at(out, first), outputs()},
                               .row_offsets = taps.data(),
                               .column_offsets = windows.data()});
    }
    return out;
  }

  /// Each thread takes whole images, and adds their windows' gradients up a cacheful at a time.
  Tensor input_gradient(const Tensor& grad, const Tensor& weight) const {
    const DType type = grad.dtype();
    const Tensor upstream = in_order(grad, channels_last());
    const Tensor factors = in_order(weight, is_depthwise() ? weight_order() : channels_last());
    const Tensor out = allocate_images(padded_, type);
    const Offsets windows = window_offsets(1, out.strides());
    // Without gaps between the taps, a whole row of the kernel is one run.
    const bool rows_are_runs = groups_ == 1 && window_.dilation[1] == 1 && !is_depthwise();
    const int64_t run = is_depthwise() ? outputs() : weight_[1] * (rows_are_runs ? weight_[3] : 1);
    Offsets runs = tap_offsets(1, out.strides());
    if (rows_are_runs) std::erase_if(runs, [&](int64_t offset) { return offset % (padded_[3] * input_[1]) != 0; });
    const int64_t per_image = std::ssize(windows);
    const int64_t image_size = padded_.without(0).numel();
    const int64_t band = std::clamp<int64_t>(32768 / depth(), 48, 1024);

    parallel_for(input_[0], upstream.numel() * depth() / 8, [&](int64_t begin, int64_t end) {
      const kernels::Scratch columns(band * depth() * element_size(type));
      for (int64_t first = begin * per_image; first < end * per_image; first += band) {
        const int64_t count = std::min(band, end * per_image - first);
        const int64_t cleared = ceil_div(first, per_image);
        std::memset(at(out, cleared * image_size), 0,
                    (ceil_div(first + count, per_image) - cleared) * image_size * element_size(type));
        for (int64_t group = 0; group < (is_depthwise() ? 1 : groups_); ++group) {
          if (!is_depthwise()) {
            kernels::multiply(type, {.m = count,
                                     .n = depth(),
                                     .k = group_outputs(),
                                     .a = {at(upstream, first * outputs() + group * group_outputs()), outputs()},
                                     .b = {at(factors, group * group_outputs() * depth()), depth()},
                                     .c = {columns.data(), depth()}});
          }
          for (int64_t i = 0, image = first / per_image, window = first % per_image; i < count; ++i) {
            const kernels::Runs target{at(out, image * image_size + windows[window] + group * weight_[1]), runs.data(),
                                       std::ssize(runs), run};
            const void* const terms = static_cast<std::byte*>(columns.data()) + i * depth() * element_size(type);
            kernels::of(type).add_to_runs(target, is_depthwise() ? data(factors) : terms,
                                          is_depthwise() ? at(upstream, (first + i) * outputs()) : nullptr);
            if (++window == per_image) window = 0, ++image;
          }
        }
      }
    });
    return padded_ == input_ ? out : copy_of(inner_part(out));
  }

  bool suits_winograd(DType type) const {
    const kernels::Window& w = window_;
    const auto both_are = [](const int64_t(&pair)[2], int64_t value) { return pair[0] == value && pair[1] == value; };
    return type == kFloat32 && groups_ == 1 && input_.numel() > 0 && both_are(w.kernel, 3) && both_are(w.stride, 1) &&
           both_are(w.dilation, 1) && kernels::suits_winograd(input_[1], outputs(), w.result[0], w.result[1]);
  }

  // The three products by Winograd's method, each with whether it is finite.

  std::pair<Tensor, bool> winograd_result(const Tensor& x, const Tensor& weight, const Tensor& bias) const {
    const auto [images, factors] = std::pair(in_order(x, channels_last()), in_order(weight, weight_order()));
    const Tensor addend = bias.defined() ? row_major(bias) : bias;
    const Tensor out = allocate_images({input_[0], outputs(), window_.result[0], window_.result[1]}, kFloat32);
    return {out,
            kernels::winograd_convolve(images_of(images), {data<float>(factors), input_[1] * outputs(), outputs(), 1},
                                       bias.defined() ? data<float>(addend) : nullptr, images_of(out))};
  }
  /// It is the convolution with the weights turned over.
  std::pair<Tensor, bool> winograd_input_gradient(const Tensor& grad, const Tensor& weight) const {
    const auto [upstream, factors] = std::pair(in_order(grad, channels_last()), in_order(weight, weight_order()));
    const Tensor out = allocate_images(input_, kFloat32);
    const int64_t tap_step = input_[1] * outputs();
    return {out, kernels::winograd_convolve(images_of(upstream),
                                            {data<float>(factors) + 8 * tap_step, -tap_step, 1, outputs()}, nullptr,
                                            images_of(out))};
  }
  std::pair<Tensor, bool> winograd_weight_gradient(const Tensor& x, const Tensor& grad) const {
    const auto [images, upstream] = std::pair(in_order(x, channels_last()), in_order(grad, channels_last()));
    const Tensor out = allocate(weight_, strides_in_order(weight_, weight_order()), kFloat32);
    return {out, kernels::winograd_weight_gradient(images_of(images), images_of(upstream), data<float>(out))};
  }

  /// The same on `times` as many images, or groups.
  Convolution with_images(int64_t times) const {
    return {input_.with(0, times * input_[0]), weight_, options(groups_)};
  }
  Convolution with_groups(int64_t times) const {
    return {input_.with(1, times * input_[1]), weight_.with(0, times * weight_[0]), options(times * groups_)};
  }
  auto attributes() const { return std::tie(input_, weight_, window_.stride, window_.padding, window_.dilation); }

 private:
  ConvOptions options(int64_t groups) const {
    const kernels::Window& w = window_;
    return {{w.stride[0], w.stride[1]}, {w.padding[0], w.padding[1]}, {w.dilation[0], w.dilation[1]}, groups};
  }

  using Offsets = pool::Vector<int64_t>;

  Tensor inner_part(const Tensor& whole) const {
    return alias(whole, input_, whole.strides(),
                 window_.padding[0] * whole.strides()[2] + window_.padding[1] * whole.strides()[3]);
  }

  Tensor padded(const Tensor& x) const {
    // A kernel of one tap reads each element once, which would not repay a copy.
    if (padded_ == input_ && depth() == weight_[1] && !is_depthwise()) return x;
    if (padded_ == input_) return in_order(x, channels_last());
    Tensor whole = allocate_images(padded_, x.dtype());
    parallel_for(whole.nbytes(), whole.nbytes() / 16,
                 [&](int64_t begin, int64_t end) { std::memset(data(whole) + begin, 0, end - begin); });
    copy_into(inner_part(whole), x);
    return whole;
  }

  /// Where each window of the first images starts, in the padded input.
  Offsets window_offsets(int64_t images, const Shape& strides) const {
    const auto [down, across] = std::pair(window_.result[0], window_.result[1]);
    Offsets offsets(images * down * across);
    const int64_t step = window_.stride[1] * strides[3];
    for (int64_t line = 0; line < images * down; ++line) {
      const int64_t start = line / down * strides[0] + line % down * window_.stride[0] * strides[2];
      for (int64_t x = 0; x < across; ++x) offsets[line * across + x] = start + x * step;
    }
    return offsets;
  }

  /// Where the first channels of each tap lie, from a window's start.
  Offsets tap_offsets(int64_t channels, const Shape& strides) const {
    Offsets offsets;
    offsets.reserve(weight_[2] * weight_[3] * channels);
    for (int64_t tap = 0; tap < weight_[2] * weight_[3]; ++tap) {
      const int64_t pixel =
          tap / weight_[3] * window_.dilation[0] * strides[2] + tap % weight_[3] * window_.dilation[1] * strides[3];
      for (int64_t channel = 0; channel < channels; ++channel) offsets.push_back(pixel + channel * strides[1]);
    }
    return offsets;
  }

  static kernels::Images images_of(const Tensor& x) {
    return {data<float>(x), x.size(0), x.size(2), x.size(3), x.size(1)};
  }
  static Shape weight_order() { return {2, 3, 1, 0}; }
  static std::byte* at(const Tensor& x, int64_t element) {
    return data(x) + (x.numel() == 0 ? 0 : element * element_size(x.dtype()));
  }
  int64_t outputs() const { return weight_[0]; }
  int64_t group_outputs() const { return outputs() / groups_; }
  int64_t depth() const { return weight_[1] * weight_[2] * weight_[3]; }
  /// One channel a group leaves a product nothing to vectorize over.
  bool is_depthwise() const { return groups_ == input_[1] && groups_ == outputs(); }

  Shape input_;
  Shape weight_;
  int64_t groups_;
  kernels::Window window_;
  Shape padded_;
};

/// Any of the three products. Of the input, the weight and the result, or their gradients, it gives one from the
/// other two, in that order. So its transpose by either of those is the product that gives that one.
struct Conv {
  enum Role : std::uint8_t { X, Weight, Result };
  static constexpr kinds::Bilinear kind{"conv"};
  Convolution products;
  Role gives = Result;

  Tensor run(const Tensor& a, const Tensor& b, const Tensor& bias) const {
    if (!products.suits_winograd(a.dtype())) return directly(a, b, bias);
    const auto [quick, is_finite] = gives == Result ? products.winograd_result(a, b, bias)
                                    : gives == X    ? products.winograd_input_gradient(b, a)
                                                    : products.winograd_weight_gradient(a, b);
    return is_finite ? quick : where(isfinite(quick), quick, directly(a, b, bias));
  }
  Tensor directly(const Tensor& a, const Tensor& b, const Tensor& bias) const {
    return gives == Result ? products.result(a, b, bias)
           : gives == X    ? products.input_gradient(b, a)
                           : products.weight_gradient(a, b);
  }
  std::array<Role, 2> factors() const { return {gives == X ? Weight : X, gives == Result ? Weight : Result}; }
  void transpose(ReverseStep& step) const {
    const auto takes = factors();
    for (const size_t i : {0, 1}) {
      if (!step.needs(i)) continue;
      const Conv op{products, takes[i]};
      const Tensor other = step.input(1 - i);
      step.give(i, takes[1 - i] < gives ? dispatch(op, other, step.grad(), Tensor())
                                        : dispatch(op, step.grad(), other, Tensor()));
    }
    if (step.needs(2)) step.give(2, sum(step.grad(), {0, 2, 3}));
  }
  /// Examples that share their weight are more images. Otherwise they are more groups.
  Tensor batch(const BatchStep& step) const {
    const bool are_images = gives != Weight && step.is_mapped[gives == X ? 0 : 1] == 0;
    const auto axis_of = [&](Role role) { return are_images || role == Weight ? 0 : 1; };
    const auto folded = [&](size_t i) {
      return are_images && factors()[i] == Weight ? step.inputs[i] : step.folded(i, axis_of(factors()[i]));
    };
    const Conv op{are_images ? products.with_images(step.size) : products.with_groups(step.size), gives};
    const Tensor& bias = step.inputs[2];
    const bool takes_bias = are_images && step.is_mapped[2] == 0;
    const Tensor result =
        step.unfolded(dispatch(op, folded(0), folded(1), takes_bias ? bias : Tensor()), axis_of(gives));
    return takes_bias || !bias.defined() ? result : result + step.mapped(2).reshape({step.size, 1, -1, 1, 1});
  }
  auto attributes() const { return std::tie(products, gives); }
};

Tensor convolve(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t spatial,
                const ConvOptions& options) {
  require_same_floating(x, weight);
  require_same_floating(x, bias);
  return as_image_batch(x, spatial, [&](const Tensor& images) {
    const int64_t groups = options.groups;
    require(weight.dim() == spatial + 2 && weight.numel() > 0 && groups > 0 && groups <= weight.size(0) &&
                weight.size(0) % groups == 0 && weight.size(1) * groups == images.size(1),
            "an input of shape {} does not fit a weight of {}, which is [out, in / groups, ...], with {} groups",
            x.shape(), weight.shape(), groups);
    if (bias.defined()) {
      require(bias.shape() == Shape{weight.size(0)}, "a bias of shape {} does not fit a weight of {}", bias.shape(),
              weight.shape());
    }
    const Tensor kernel = spatial == 1 ? weight.unsqueeze(2) : weight;
    return dispatch(Conv{{images.shape(), kernel.shape(), options}}, images, kernel, bias);
  });
}

}  // namespace

Tensor conv2d(const Input& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  const OpScope scope("conv2d", x.where);
  return convolve(x, weight, bias, 2, options);
}

Tensor conv1d(const Input& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  const OpScope scope("conv1d", x.where);
  return convolve(
      x, weight, bias, 1,
      {{1, options.stride.across}, {0, options.padding.across}, {1, options.dilation.across}, options.groups});
}

}  // namespace backtape
