#pragma once

#include <backtape/autograd/tensor.h>

namespace backtape {

/// exp(x), scaled to sum to 1 along an axis.
Tensor softmax(const Input& x, Axis axis);
/// log(softmax(x)), exact also where the probabilities underflow.
Tensor log_softmax(const Input& x, Axis axis);
/// −log_softmax(logits)[i, labels[i]] for each row i, in one pass: the heart of nn::cross_entropy.
Tensor softmax_cross_entropy(const Input& logits, const Tensor& labels);

}  // namespace backtape
