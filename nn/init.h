#pragma once

// PyTorch's initializers. Each overwrites a tensor in place, unrecorded, from the thread's generator.

#include <backtape/autograd/tensor.h>

namespace backtape::nn::init {

/// Every element the same.
void constant_(const Tensor& tensor, double value);
inline void zeros_(const Tensor& tensor) { constant_(tensor, 0); }
inline void ones_(const Tensor& tensor) { constant_(tensor, 1); }
/// Independent draws.
void uniform_(const Tensor& tensor, double low = 0, double high = 1);
void normal_(const Tensor& tensor, double mean = 0, double deviation = 1);
/// A normal distribution without what lies outside [low, high]. Those are values, not numbers of deviations.
void trunc_normal_(const Tensor& tensor, double mean = 0, double deviation = 1, double low = -2, double high = 2);
/// Orthonormal rows or columns, whichever are fewer, times `gain`. Further axes count as columns.
void orthogonal_(const Tensor& weight, double gain = 1);

/// Variance 2 gain² / (fan in + fan out), for a weight of [out, in, ...].
void xavier_uniform_(const Tensor& weight, double gain = 1);
void xavier_normal_(const Tensor& weight, double gain = 1);
/// Variance 2 / ((1 + slope²) fan in), for a ReLU with that slope below zero.
void kaiming_uniform_(const Tensor& weight, double slope = 0);
void kaiming_normal_(const Tensor& weight, double slope = 0);

}  // namespace backtape::nn::init
