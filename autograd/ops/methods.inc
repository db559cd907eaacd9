// The ops that are also methods of Tensor. Each line repeats an op's parameters after the first.
//
// BACKTAPE_METHOD(result, name, (parameters), (their names)), where BACKTAPE_OR gives a default. Options are not defined yet
// where Tensor is, so an op that has them gets one line without and one with.

// clang-format off
#define BACKTAPE_PLAIN(name) BACKTAPE_METHOD(Tensor, name, (), ())
#define BACKTAPE_WITH_OPERAND(name) BACKTAPE_METHOD(Tensor, name, (const Operand& other), (other))
#define BACKTAPE_WITH_TENSOR(name) BACKTAPE_METHOD(Tensor, name, (const Tensor& other), (other))
#define BACKTAPE_ALONG(name) BACKTAPE_METHOD(Tensor, name, (Axis axis), (axis))
#define BACKTAPE_WITH_SHAPE(name) BACKTAPE_METHOD(Tensor, name, (const Shape& sizes), (sizes))
#define BACKTAPE_REDUCING(name) BACKTAPE_METHOD(Tensor, name, (const Shape& axes BACKTAPE_OR({}), Flag keepdim BACKTAPE_OR(false)), (axes, keepdim))
#define BACKTAPE_PICKING(name) BACKTAPE_METHOD(ValuesAndIndices, name, (Axis axis, Flag keepdim BACKTAPE_OR(false)), (axis, keepdim))
#define BACKTAPE_AT_INDEX(name, Source) BACKTAPE_METHOD(Tensor, name, (Axis axis, const Tensor& index, const Source& source), (axis, index, source))
#define BACKTAPE_CONVOLVING(name, Options) \
  BACKTAPE_METHOD(Tensor, name, (const Tensor& weight, const Tensor& bias BACKTAPE_OR({})), (weight, bias)) \
  BACKTAPE_METHOD(Tensor, name, (const Tensor& weight, const Tensor& bias, const Options& options), (weight, bias, options))
#define BACKTAPE_SIZED(name) BACKTAPE_METHOD(Tensor, name, (const PerAxis<int64_t>& size), (size))
#define BACKTAPE_POOLING(name) BACKTAPE_SIZED(name) \
  BACKTAPE_METHOD(Tensor, name, (const PerAxis<int64_t>& size, const PoolOptions& options), (size, options))

BACKTAPE_PLAIN(abs) BACKTAPE_PLAIN(sign) BACKTAPE_PLAIN(floor) BACKTAPE_PLAIN(ceil) BACKTAPE_PLAIN(trunc)
BACKTAPE_PLAIN(round) BACKTAPE_PLAIN(relu) BACKTAPE_PLAIN(relu6) BACKTAPE_PLAIN(neg) BACKTAPE_PLAIN(square)
BACKTAPE_PLAIN(reciprocal) BACKTAPE_PLAIN(exp) BACKTAPE_PLAIN(exp2) BACKTAPE_PLAIN(expm1) BACKTAPE_PLAIN(log)
BACKTAPE_PLAIN(log2) BACKTAPE_PLAIN(log10) BACKTAPE_PLAIN(log1p) BACKTAPE_PLAIN(sqrt) BACKTAPE_PLAIN(rsqrt)
BACKTAPE_PLAIN(sin) BACKTAPE_PLAIN(cos) BACKTAPE_PLAIN(tan) BACKTAPE_PLAIN(asin) BACKTAPE_PLAIN(acos)
BACKTAPE_PLAIN(atan) BACKTAPE_PLAIN(sinh) BACKTAPE_PLAIN(cosh) BACKTAPE_PLAIN(tanh) BACKTAPE_PLAIN(asinh)
BACKTAPE_PLAIN(acosh) BACKTAPE_PLAIN(atanh) BACKTAPE_PLAIN(erf) BACKTAPE_PLAIN(erfc) BACKTAPE_PLAIN(erfinv)
BACKTAPE_PLAIN(lgamma) BACKTAPE_PLAIN(digamma) BACKTAPE_PLAIN(sigmoid) BACKTAPE_PLAIN(logsigmoid)
BACKTAPE_PLAIN(softplus) BACKTAPE_PLAIN(silu) BACKTAPE_PLAIN(mish) BACKTAPE_PLAIN(hardswish) BACKTAPE_PLAIN(gelu)
BACKTAPE_PLAIN(gelu_tanh) BACKTAPE_PLAIN(logical_not) BACKTAPE_PLAIN(isnan) BACKTAPE_PLAIN(isinf)
BACKTAPE_PLAIN(isfinite) BACKTAPE_PLAIN(nonzero) BACKTAPE_PLAIN(contiguous) BACKTAPE_PLAIN(clone) BACKTAPE_PLAIN(trace)
BACKTAPE_PLAIN(max) BACKTAPE_PLAIN(min) BACKTAPE_PLAIN(median)
BACKTAPE_WITH_OPERAND(add) BACKTAPE_WITH_OPERAND(sub) BACKTAPE_WITH_OPERAND(mul) BACKTAPE_WITH_OPERAND(div)
BACKTAPE_WITH_OPERAND(pow) BACKTAPE_WITH_OPERAND(minimum) BACKTAPE_WITH_OPERAND(maximum)
BACKTAPE_WITH_OPERAND(remainder) BACKTAPE_WITH_OPERAND(fmod) BACKTAPE_WITH_OPERAND(atan2)
BACKTAPE_WITH_OPERAND(logaddexp) BACKTAPE_WITH_OPERAND(xlogy) BACKTAPE_WITH_OPERAND(eq) BACKTAPE_WITH_OPERAND(ne)
BACKTAPE_WITH_OPERAND(lt) BACKTAPE_WITH_OPERAND(le) BACKTAPE_WITH_OPERAND(gt) BACKTAPE_WITH_OPERAND(ge)
BACKTAPE_WITH_TENSOR(logical_and) BACKTAPE_WITH_TENSOR(logical_or) BACKTAPE_WITH_TENSOR(logical_xor)
BACKTAPE_WITH_TENSOR(masked_select) BACKTAPE_WITH_TENSOR(matmul) BACKTAPE_WITH_TENSOR(dot) BACKTAPE_WITH_TENSOR(outer)
BACKTAPE_WITH_TENSOR(kron) BACKTAPE_WITH_TENSOR(prelu) BACKTAPE_WITH_TENSOR(softmax_cross_entropy)
BACKTAPE_WITH_TENSOR(embedding)
BACKTAPE_ALONG(softmax) BACKTAPE_ALONG(log_softmax) BACKTAPE_ALONG(cumsum) BACKTAPE_ALONG(cumprod)
BACKTAPE_ALONG(logcumsumexp) BACKTAPE_ALONG(unsqueeze)
BACKTAPE_WITH_SHAPE(reshape) BACKTAPE_WITH_SHAPE(permute) BACKTAPE_WITH_SHAPE(expand) BACKTAPE_WITH_SHAPE(flip)
BACKTAPE_WITH_SHAPE(repeat) BACKTAPE_WITH_SHAPE(tile) BACKTAPE_WITH_SHAPE(sum_to)
BACKTAPE_REDUCING(sum) BACKTAPE_REDUCING(prod) BACKTAPE_REDUCING(mean) BACKTAPE_REDUCING(amax) BACKTAPE_REDUCING(amin)
BACKTAPE_REDUCING(all) BACKTAPE_REDUCING(any) BACKTAPE_REDUCING(logsumexp)
BACKTAPE_PICKING(max) BACKTAPE_PICKING(min) BACKTAPE_PICKING(median)
BACKTAPE_AT_INDEX(index_add, Tensor) BACKTAPE_AT_INDEX(index_copy, Tensor) BACKTAPE_AT_INDEX(scatter_add, Tensor)
BACKTAPE_AT_INDEX(scatter, Operand)
BACKTAPE_CONVOLVING(conv1d, ConvOptions) BACKTAPE_CONVOLVING(conv2d, ConvOptions)
BACKTAPE_CONVOLVING(conv3d, ConvOptions) BACKTAPE_CONVOLVING(conv_transpose1d, ConvTransposeOptions)
BACKTAPE_CONVOLVING(conv_transpose2d, ConvTransposeOptions) BACKTAPE_CONVOLVING(conv_transpose3d, ConvTransposeOptions)
BACKTAPE_POOLING(max_pool1d) BACKTAPE_POOLING(max_pool2d) BACKTAPE_POOLING(max_pool3d) BACKTAPE_POOLING(avg_pool1d)
BACKTAPE_POOLING(avg_pool2d) BACKTAPE_POOLING(avg_pool3d)
BACKTAPE_SIZED(adaptive_max_pool1d) BACKTAPE_SIZED(adaptive_max_pool2d) BACKTAPE_SIZED(adaptive_max_pool3d)
BACKTAPE_SIZED(adaptive_avg_pool1d) BACKTAPE_SIZED(adaptive_avg_pool2d) BACKTAPE_SIZED(adaptive_avg_pool3d)

BACKTAPE_METHOD(Tensor, huber, (double p BACKTAPE_OR(1.0)), (p))
BACKTAPE_METHOD(Tensor, leaky_relu, (double p BACKTAPE_OR(0.01)), (p))
BACKTAPE_METHOD(Tensor, elu, (double p BACKTAPE_OR(1.0)), (p))
BACKTAPE_METHOD(Tensor, glu, (Axis axis BACKTAPE_OR(-1)), (axis))
BACKTAPE_METHOD(Tensor, nan_to_num, (double nan BACKTAPE_OR(0), std::optional<double> posinf BACKTAPE_OR({}), std::optional<double> neginf BACKTAPE_OR({})),
                (nan, posinf, neginf))
BACKTAPE_METHOD(Tensor, clamp, (std::optional<Scalar> low, std::optional<Scalar> high BACKTAPE_OR({})), (low, high))
BACKTAPE_METHOD(Tensor, clamp, (const Tensor& low, const Tensor& high BACKTAPE_OR({})), (low, high))
BACKTAPE_METHOD(Tensor, lerp, (const Tensor& end, const Operand& weight), (end, weight))
BACKTAPE_METHOD(Tensor, masked_fill, (const Tensor& mask, Scalar value), (mask, value))
BACKTAPE_METHOD(bool, equal, (const Tensor& other), (other))
BACKTAPE_METHOD(bool, allclose, (const Tensor& other, double rtol BACKTAPE_OR(1e-5), double atol BACKTAPE_OR(1e-8)), (other, rtol, atol))
BACKTAPE_METHOD(bool, all_finite, (), ())
BACKTAPE_METHOD(Tensor, var, (const Shape& axes BACKTAPE_OR({})), (axes))
BACKTAPE_METHOD(Tensor, var, (const Shape& axes, const VarianceOptions& options), (axes, options))
BACKTAPE_METHOD(Tensor, std, (const Shape& axes BACKTAPE_OR({})), (axes))
BACKTAPE_METHOD(Tensor, std, (const Shape& axes, const VarianceOptions& options), (axes, options))
BACKTAPE_METHOD(Tensor, norm, (double p BACKTAPE_OR(2), const Shape& axes BACKTAPE_OR({}), Flag keepdim BACKTAPE_OR(false)), (p, axes, keepdim))
BACKTAPE_METHOD(Tensor, normalize, (double p BACKTAPE_OR(2), Axis axis BACKTAPE_OR(1), double eps BACKTAPE_OR(1e-12)), (p, axis, eps))
BACKTAPE_METHOD(Tensor, cosine_similarity, (const Tensor& other, Axis axis BACKTAPE_OR(1), double eps BACKTAPE_OR(1e-8)),
                (other, axis, eps))
BACKTAPE_METHOD(Tensor, diff, (Integer n BACKTAPE_OR(1), Axis axis BACKTAPE_OR(-1)), (n, axis))
BACKTAPE_METHOD(Tensor, argmax, (std::optional<Axis> axis BACKTAPE_OR({}), Flag keepdim BACKTAPE_OR(false)), (axis, keepdim))
BACKTAPE_METHOD(Tensor, argmin, (std::optional<Axis> axis BACKTAPE_OR({}), Flag keepdim BACKTAPE_OR(false)), (axis, keepdim))
BACKTAPE_METHOD(Tensor, argsort, (Axis axis BACKTAPE_OR(-1), Flag descending BACKTAPE_OR(false)), (axis, descending))
BACKTAPE_METHOD(ValuesAndIndices, sort, (Axis axis BACKTAPE_OR(-1), Flag descending BACKTAPE_OR(false)), (axis, descending))
BACKTAPE_METHOD(ValuesAndIndices, topk, (int64_t k, Axis axis BACKTAPE_OR(-1), Flag largest BACKTAPE_OR(true)), (k, axis, largest))
BACKTAPE_METHOD(Tensor, searchsorted, (const Operand& values), (values))
BACKTAPE_METHOD(Tensor, searchsorted, (const Operand& values, const SearchOptions& options), (values, options))
BACKTAPE_METHOD(Tensor, flatten, (Axis first BACKTAPE_OR(0), Axis last BACKTAPE_OR(-1)), (first, last))
BACKTAPE_METHOD(Tensor, unflatten, (Axis axis, const Shape& sizes), (axis, sizes))
BACKTAPE_METHOD(Tensor, transpose, (Axis a, Axis b), (a, b))
BACKTAPE_METHOD(Tensor, movedim, (const Shape& from, const Shape& to), (from, to))
BACKTAPE_METHOD(Tensor, squeeze, (std::optional<Axis> axis BACKTAPE_OR({})), (axis))
BACKTAPE_METHOD(Tensor, slice, (Axis axis, std::optional<int64_t> start, std::optional<int64_t> stop BACKTAPE_OR({}), int64_t step BACKTAPE_OR(1)),
                (axis, start, stop, step))
BACKTAPE_METHOD(Tensor, select, (Axis axis, Integer index), (axis, index))
BACKTAPE_METHOD(Tensor, narrow, (Axis axis, Integer start, Integer length), (axis, start, length))
BACKTAPE_METHOD(Tensor, unfold, (Axis axis, Integer size, Integer step), (axis, size, step))
BACKTAPE_METHOD(Tensor, to, (DType type), (type))
BACKTAPE_METHOD(Tensors, split, (int64_t size, Axis axis BACKTAPE_OR(0)), (size, axis))
BACKTAPE_METHOD(Tensors, split, (const std::vector<int64_t>& sizes, Axis axis BACKTAPE_OR(0)), (sizes, axis))
BACKTAPE_METHOD(Tensors, split, (std::initializer_list<int64_t> sizes, Axis axis BACKTAPE_OR(0)), (sizes, axis))
BACKTAPE_METHOD(Tensors, chunk, (int64_t count, Axis axis BACKTAPE_OR(0)), (count, axis))
BACKTAPE_METHOD(Tensors, unbind, (Axis axis BACKTAPE_OR(0)), (axis))
BACKTAPE_METHOD(Tensor, pad, (ArrayRef<int64_t> amounts, Scalar value BACKTAPE_OR(0)), (amounts, value))
BACKTAPE_METHOD(Tensor, pad, (ArrayRef<int64_t> amounts, PadMode mode), (amounts, mode))
BACKTAPE_METHOD(Tensor, roll, (const Shape& shifts, const Shape& axes BACKTAPE_OR({})), (shifts, axes))
BACKTAPE_METHOD(Tensor, repeat_interleave, (const Operand& counts, std::optional<Axis> axis BACKTAPE_OR({})), (counts, axis))
BACKTAPE_METHOD(Tensor, pixel_shuffle, (Integer factor), (factor))
BACKTAPE_METHOD(Tensor, tril, (int64_t offset BACKTAPE_OR(0)), (offset))
BACKTAPE_METHOD(Tensor, triu, (int64_t offset BACKTAPE_OR(0)), (offset))
BACKTAPE_METHOD(Tensor, diag, (Integer offset BACKTAPE_OR(0)), (offset))
BACKTAPE_METHOD(Tensor, diagonal, (Integer offset BACKTAPE_OR(0), Axis first BACKTAPE_OR(0), Axis second BACKTAPE_OR(1)), (offset, first, second))
BACKTAPE_METHOD(Tensor, diag_embed, (Integer offset BACKTAPE_OR(0), Axis first BACKTAPE_OR(-2), Axis second BACKTAPE_OR(-1)),
                (offset, first, second))
BACKTAPE_METHOD(Tensor, index_select, (Axis axis, const Tensor& index), (axis, index))
BACKTAPE_METHOD(Tensor, gather, (Axis axis, const Tensor& index), (axis, index))
BACKTAPE_METHOD(Tensor, scatter_reduce, (Axis axis, const Tensor& index, const Tensor& source, ScatterReduction reduction),
                (axis, index, source, reduction))
BACKTAPE_METHOD(Tensor, scatter_reduce, (Axis axis, const Tensor& index, const Tensor& source, ScatterReduction reduction, const ScatterOptions& options),
                (axis, index, source, reduction, options))
BACKTAPE_METHOD(Tensor, bincount, (const Tensor& weights BACKTAPE_OR({}), int64_t minlength BACKTAPE_OR(0)), (weights, minlength))
BACKTAPE_METHOD(Tensor, one_hot, (int64_t classes BACKTAPE_OR(-1)), (classes))
BACKTAPE_METHOD(Tensor, cross, (const Tensor& other, Axis axis BACKTAPE_OR(-1)), (other, axis))
BACKTAPE_METHOD(Tensor, cdist, (const Tensor& other, double p BACKTAPE_OR(2)), (other, p))
BACKTAPE_METHOD(Tensor, linear, (const Tensor& weight, const Tensor& bias BACKTAPE_OR({})), (weight, bias))
BACKTAPE_METHOD(Tensor, interpolate, (const InterpolateOptions& options), (options))
BACKTAPE_METHOD(Tensor, layer_norm, (const Shape& shape, const Tensor& weight BACKTAPE_OR({}), const Tensor& bias BACKTAPE_OR({}), double eps BACKTAPE_OR(1e-5)),
                (shape, weight, bias, eps))
BACKTAPE_METHOD(Tensor, rms_norm, (const Shape& shape, const Tensor& weight BACKTAPE_OR({}), std::optional<double> eps BACKTAPE_OR({})),
                (shape, weight, eps))
BACKTAPE_METHOD(Tensor, group_norm, (Integer groups, const Tensor& weight BACKTAPE_OR({}), const Tensor& bias BACKTAPE_OR({}), double eps BACKTAPE_OR(1e-5)),
                (groups, weight, bias, eps))
BACKTAPE_METHOD(Tensor, instance_norm, (const Tensor& weight BACKTAPE_OR({}), const Tensor& bias BACKTAPE_OR({}), double eps BACKTAPE_OR(1e-5)),
                (weight, bias, eps))
BACKTAPE_METHOD(Tensor, batch_norm, (const Tensor& mean, const Tensor& variance, const Tensor& weight BACKTAPE_OR({}), const Tensor& bias BACKTAPE_OR({})),
                (mean, variance, weight, bias))
BACKTAPE_METHOD(Tensor, batch_norm, (const Tensor& mean, const Tensor& variance, const Tensor& weight, const Tensor& bias, const BatchNormStep& options),
                (mean, variance, weight, bias, options))
BACKTAPE_METHOD(Tensor, scaled_dot_product_attention, (const Tensor& key, const Tensor& value), (key, value))
BACKTAPE_METHOD(Tensor, scaled_dot_product_attention, (const Tensor& key, const Tensor& value, const AttentionOptions& options),
                (key, value, options))
BACKTAPE_METHOD(Tensor, dropout, (double p BACKTAPE_OR(0.5), bool training BACKTAPE_OR(true)), (p, training))
BACKTAPE_METHOD(Tensor, dropout2d, (double p BACKTAPE_OR(0.5), bool training BACKTAPE_OR(true)), (p, training))
BACKTAPE_METHOD(Tensor, bernoulli, (), ())
BACKTAPE_METHOD(Tensor, multinomial, (int64_t count, bool replacement BACKTAPE_OR(false)), (count, replacement))
// clang-format on

#undef BACKTAPE_PLAIN
#undef BACKTAPE_WITH_OPERAND
#undef BACKTAPE_WITH_TENSOR
#undef BACKTAPE_ALONG
#undef BACKTAPE_WITH_SHAPE
#undef BACKTAPE_REDUCING
#undef BACKTAPE_PICKING
#undef BACKTAPE_AT_INDEX
#undef BACKTAPE_CONVOLVING
#undef BACKTAPE_SIZED
#undef BACKTAPE_POOLING
#undef BACKTAPE_METHOD
#undef BACKTAPE_OR
