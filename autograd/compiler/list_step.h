#pragma once

#include <backtape/autograd/ops/arithmetic.h>
#include <backtape/autograd/ops/reductions.h>
#include <backtape/autograd/region.h>

namespace backtape::detail {

/// Shows a backward rule tensors that are on no tape's entry, and collects what it gives.
class ListStep final : public ReverseStep {
 public:
  ListStep(std::span<const Tensor> inputs, std::span<const Tensor> values, std::span<const Tensor> upstream,
           std::span<const std::uint8_t> needs)
      : gradients(inputs.size()), inputs_(inputs), values_(values), upstream_(upstream), needs_(needs) {}

  std::size_t input_count() const override { return inputs_.size(); }
  std::size_t result_count() const override { return upstream_.size(); }
  Tensor input(std::size_t index) const override { return inputs_[index]; }
  const Shape& input_shape(std::size_t index) const override { return inputs_[index].shape(); }
  Tensor value(std::size_t index) const override { return values_[index]; }
  const Tensor& grad(std::size_t result) override {
    require(result < upstream_.size(), "the op has no result {}", result);
    return upstream_[result];
  }
  bool needs(std::size_t index) const override {
    require(index < needs_.size(), "the op has no input {}", index);
    return needs_[index] != 0;
  }
  void give(std::size_t index, Tensor gradient) override {
    if (!needs(index) || !gradient.defined()) return;
    gradient = sum_to(gradient, input_shape(index)).to(inputs_[index].dtype());
    gradients[index] = gradients[index].defined() ? gradients[index] + gradient : gradient;
  }
  void give_part(std::size_t index, const Part& part) override { give(index, with_parts({}, {&part, 1})); }

  Values gradients;

 private:
  std::span<const Tensor> inputs_;
  std::span<const Tensor> values_;
  std::span<const Tensor> upstream_;
  std::span<const std::uint8_t> needs_;
};

}  // namespace backtape::detail
