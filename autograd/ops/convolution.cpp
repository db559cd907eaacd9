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
        depth_(weight.without(0).numel()),
        window_(input, weight.part(2, weight.size()), options.stride, options.padding, options.dilation),
        padded_(input) {
    for (int64_t axis = 0; axis < window_.axes(); ++axis) padded_[2 + axis] += 2 * window_.padding[axis];
  }

  Shape result_shape() const { return images_of_size(input_[0], outputs(), window_.result); }

  Tensor result(const Tensor& x, const Tensor& weight, const Tensor& bias) const {
    const DType type = x.dtype();
    const Tensor images = padded(x);
    const Tensor factors = in_order(weight, weight_order());
    const Tensor addend = bias.defined() ? row_major(bias) : bias;
    Tensor out = allocate_images(result_shape(), type);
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
    const Tensor upstream = in_order(grad, channels_last(input_.size()));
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
    const Tensor upstream = in_order(grad, channels_last(input_.size()));
    const Tensor factors = in_order(weight, is_depthwise() ? weight_order() : channels_last(input_.size()));
    const Tensor out = allocate_images(padded_, type);
    const Offsets windows = window_offsets(1, out.strides());
    // Without gaps between the taps, a whole row of the kernel is one run.
    const bool rows_are_runs = groups_ == 1 && window_.dilation.back() == 1 && !is_depthwise();
    const int64_t run = is_depthwise() ? outputs() : weight_[1] * (rows_are_runs ? weight_.back() : 1);
    Offsets runs = tap_offsets(1, out.strides());
    if (rows_are_runs) std::erase_if(runs, [&](int64_t offset) { return offset % (padded_.back() * input_[1]) != 0; });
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
    const SlidingWindow& w = window_;
    return type == kFloat32 && groups_ == 1 && input_.numel() > 0 && w.kernel == Shape(3, 3) &&
           w.stride == Shape(1, 1) && w.dilation == Shape(1, 1) &&
           kernels::suits_winograd(input_[1], outputs(), w.result[0], w.result[1]);
  }

  // The three products by Winograd's method, each with whether it is finite.

  std::pair<Tensor, bool> winograd_result(const Tensor& x, const Tensor& weight, const Tensor& bias) const {
    const auto [images, factors] =
        std::pair(in_order(x, channels_last(input_.size())), in_order(weight, weight_order()));
    const Tensor addend = bias.defined() ? row_major(bias) : bias;
    const Tensor out = allocate_images(result_shape(), kFloat32);
    return {out,
            kernels::winograd_convolve(images_of(images), {data<float>(factors), input_[1] * outputs(), outputs(), 1},
                                       bias.defined() ? data<float>(addend) : nullptr, images_of(out))};
  }
  /// It is the convolution with the weights turned over.
  std::pair<Tensor, bool> winograd_input_gradient(const Tensor& grad, const Tensor& weight) const {
    const auto [upstream, factors] =
        std::pair(in_order(grad, channels_last(input_.size())), in_order(weight, weight_order()));
    const Tensor out = allocate_images(input_, kFloat32);
    const int64_t tap_step = input_[1] * outputs();
    return {out, kernels::winograd_convolve(images_of(upstream),
                                            {data<float>(factors) + 8 * tap_step, -tap_step, 1, outputs()}, nullptr,
                                            images_of(out))};
  }
  std::pair<Tensor, bool> winograd_weight_gradient(const Tensor& x, const Tensor& grad) const {
    const auto [images, upstream] =
        std::pair(in_order(x, channels_last(input_.size())), in_order(grad, channels_last(input_.size())));
    const Tensor out = allocate(weight_, strides_in_order(weight_, weight_order()), kFloat32);
    return {out, kernels::winograd_weight_gradient(images_of(images), images_of(upstream), data<float>(out))};
  }

  /// The same on `times` as many images, or groups.
  Convolution with_images(int64_t times) const {
    Convolution larger = *this;
    larger.input_[0] *= times, larger.padded_[0] *= times;
    return larger;
  }
  Convolution with_groups(int64_t times) const {
    Convolution larger = *this;
    larger.input_[1] *= times, larger.padded_[1] *= times, larger.weight_[0] *= times, larger.groups_ *= times;
    return larger;
  }
  auto attributes() const { return std::tie(window_, groups_, input_, weight_); }

 private:
  using Offsets = pool::Vector<int64_t>;

  Tensor inner_part(const Tensor& whole) const {
    int64_t offset = 0;
    for (int64_t axis = 0; axis < window_.axes(); ++axis) offset += window_.padding[axis] * whole.strides()[2 + axis];
    return alias(whole, input_, whole.strides(), offset);
  }

  Tensor padded(const Tensor& x) const {
    // A kernel of one tap reads each element once, which would not repay a copy.
    if (padded_ == input_ && depth() == weight_[1] && !is_depthwise()) return x;
    if (padded_ == input_) return in_order(x, channels_last(input_.size()));
    Tensor whole = allocate_images(padded_, x.dtype());
    parallel_for(whole.nbytes(), whole.nbytes() / 16,
                 [&](int64_t begin, int64_t end) { std::memset(data(whole) + begin, 0, end - begin); });
    copy_into(inner_part(whole), x);
    return whole;
  }

  /// The places of a grid in row-major order.
  static Offsets grid_offsets(const Shape& counts, const Shape& steps) {
    Offsets offsets(counts.numel());
    for (int64_t axis = counts.size(), known = 1; axis-- > 0 && !offsets.empty(); known *= counts[axis]) {
      for (int64_t i = known, step = steps[axis], end = known * counts[axis]; i < end; i += known, step += steps[axis])
        std::transform(offsets.data(), offsets.data() + known, offsets.data() + i,
                       [step](int64_t first) { return first + step; });
    }
    return offsets;
  }
  static Shape steps_of(Shape moves, const Shape& strides) {
    for (int64_t axis = 0; axis < moves.size(); ++axis) moves[axis] *= strides[2 + axis];
    return moves;
  }
  /// Where each window of the first images starts, in the padded input.
  Offsets window_offsets(int64_t images, const Shape& strides) const {
    return grid_offsets(window_.result.inserted(0, images), steps_of(window_.stride, strides).inserted(0, strides[0]));
  }
  /// Where the first channels of each tap lie, from a window's start.
  Offsets tap_offsets(int64_t channels, const Shape& strides) const {
    return grid_offsets(window_.kernel.inserted(window_.axes(), channels),
                        steps_of(window_.dilation, strides).inserted(window_.axes(), strides[1]));
  }

  static kernels::Images images_of(const Tensor& x) {
    return {data<float>(x), x.size(0), x.size(2), x.size(3), x.size(1)};
  }
  Shape weight_order() const { return channels_last(weight_.size()).without(0).inserted(weight_.size() - 1, 0); }
  static std::byte* at(const Tensor& x, int64_t element) {
    return data(x) + (x.numel() == 0 ? 0 : element * element_size(x.dtype()));
  }
  int64_t outputs() const { return weight_[0]; }
  int64_t group_outputs() const { return outputs() / groups_; }
  int64_t depth() const { return depth_; }
  /// One channel a group leaves a product nothing to vectorize over.
  bool is_depthwise() const { return groups_ == input_[1] && groups_ == outputs(); }

  Shape input_;
  Shape weight_;
  int64_t groups_;
  int64_t depth_;
  SlidingWindow window_;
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
    if (gives == X && bias.defined()) {
      Tensor result = run(a, b, {});
      return add_into(result, bias.reshape(Shape::filled(a.dim(), 1).with(1, -1))), result;
    }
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
    if (step.needs(2)) step.give(2, sum(step.grad(), channels_last(step.grad().dim()).without(-1)));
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
    return takes_bias || !bias.defined()
               ? result
               : result + step.mapped(2).reshape(Shape::filled(result.dim(), 1).with(0, step.size).with(2, -1));
  }
  auto attributes() const { return std::tie(gives, products); }
};

void require_fit(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t groups, bool is_transposed) {
  require_same_floating(x, weight);
  require_same_floating(x, bias);
  require(weight.dim() == x.dim() && weight.numel() > 0 && groups > 0 && groups <= weight.size(0) &&
              weight.size(0) % groups == 0 && (is_transposed ? weight.size(0) : weight.size(1) * groups) == x.size(1),
          "an input of shape {} does not fit a weight of {}, which is [{} / groups, ...], with {} groups", x.shape(),
          weight.shape(), is_transposed ? "in, out" : "out, in", groups);
  if (bias.defined()) {
    require(bias.shape() == Shape{is_transposed ? weight.size(1) * groups : weight.size(0)},
            "a bias of shape {} does not fit a weight of {}", bias.shape(), weight.shape());
  }
}

Tensor convolve(const char* name, const Input& x, const Tensor& weight, const Tensor& bias, int64_t spatial,
                ConvOptions options) {
  const OpScope scope(name, x.where);
  return as_image_batch(x, spatial, [&](const Tensor& images) {
    require_fit(images, weight, bias, options.groups, false);
    Shape before = sizes_along(options.padding, spatial);
    Shape after = before;
    for (int64_t axis = 0; options.padding.is_same && axis < spatial; ++axis) {
      require(options.stride.at(axis, spatial) == 1, "the padding \"same\" needs a stride of 1, for {}", x.shape());
      const int64_t total = (weight.size(2 + axis) - 1) * sizes_along(options.dilation, spatial)[axis];
      before[axis] = total / 2, after[axis] = total - total / 2;
    }
    // The products add zeros by themselves, but as many on each side.
    const bool pads_first = before != after || options.padding_mode != PadMode::Zeros;
    const Tensor padded = pads_first ? pad(images, pad_amounts(before, after), options.padding_mode) : images;
    options.padding = pads_first ? SpatialSize(0) : spatial_size_of(before);
    return dispatch(Conv{{padded.shape(), weight.shape(), options}}, padded, weight, bias);
  });
}

Tensor convolve_transposed(const char* name, const Input& x, const Tensor& weight, const Tensor& bias, int64_t spatial,
                           const ConvTransposeOptions& options) {
  const OpScope scope(name, x.where);
  return as_image_batch(x, spatial, [&](const Tensor& images) {
    require_fit(images, weight, bias, options.groups, true);
    const Shape stride = sizes_along(options.stride, spatial);
    const Shape dilation = sizes_along(options.dilation, spatial);
    const Shape padding = sizes_along(options.padding, spatial);
    Shape extra = sizes_along(options.output_padding, spatial);
    Shape shape = images.shape().with(1, weight.size(1) * options.groups);
    for (int64_t axis = 0; axis < spatial; ++axis) {
      int64_t& size = shape[2 + axis];
      require(extra[axis] < std::max(stride[axis], dilation[axis]) && stride[axis] > 0 && size > 0,
              "the input {} is empty, or the output padding is not below the stride or the dilation", x.shape());
      size = (size - 1) * stride[axis] - 2 * padding[axis] + (weight.size(2 + axis) - 1) * dilation[axis] +
             extra[axis] + 1;
      extra[axis] /= stride[axis];  // windows that only the output padding makes room for
    }
    const Shape none = Shape::filled(spatial, 0);
    const Conv op{{shape, weight.shape(), {options.stride, options.padding, options.dilation, options.groups}},
                  Conv::X};
    return dispatch(op, weight, extra == none ? images : pad(images, pad_amounts(none, extra)), bias);
  });
}

}  // namespace

Tensor detail::convolve_by_channel(const Tensor& x, const Tensor& weight, const Shape& images,
                                   const SlidingWindow& window, bool is_transposed) {
  const Convolution products(
      images, weight.shape(),
      {spatial_size_of(window.stride), spatial_size_of(window.padding), spatial_size_of(window.dilation), images[1]});
  return is_transposed ? products.input_gradient(x, weight) : products.result(x, weight, {});
}

Tensor conv1d(const Input& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  return convolve("conv1d", x, weight, bias, 1, options);
}
Tensor conv2d(const Input& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  return convolve("conv2d", x, weight, bias, 2, options);
}
Tensor conv3d(const Input& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  return convolve("conv3d", x, weight, bias, 3, options);
}

Tensor conv_transpose1d(const Input& x, const Tensor& weight, const Tensor& bias, const ConvTransposeOptions& options) {
  return convolve_transposed("conv_transpose1d", x, weight, bias, 1, options);
}
Tensor conv_transpose2d(const Input& x, const Tensor& weight, const Tensor& bias, const ConvTransposeOptions& options) {
  return convolve_transposed("conv_transpose2d", x, weight, bias, 2, options);
}
Tensor conv_transpose3d(const Input& x, const Tensor& weight, const Tensor& bias, const ConvTransposeOptions& options) {
  return convolve_transposed("conv_transpose3d", x, weight, bias, 3, options);
}

}  // namespace backtape
