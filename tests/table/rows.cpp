#include "tests/table/table.h"

namespace backtape::table {
namespace {

Tensor after(Tensor x, const auto& change) {
  change(x);
  return x;
}

}  // namespace

#define ROW(name, inputs, torch, ...)                                                                                 \
  Row {                                                                                                               \
    name, inputs, torch, [](const Tensors& in) -> Tensor {                                                            \
      const auto input = [&](size_t i) -> const Tensor& { return in[std::min(i, in.size() - 1)]; };                   \
      using T = const Tensor&;                                                                                        \
      return                                                                                                          \
          [](T x, [[maybe_unused]] T y, [[maybe_unused]] T z, [[maybe_unused]] T w, [[maybe_unused]] T v) -> Tensor { \
            return __VA_ARGS__;                                                                                       \
          }(input(0), input(1), input(2), input(3), input(4));                                                        \
    }                                                                                                                 \
  }

const std::vector<Row>& rows() {
  using nn::Reduction;
  // clang-format off
  static const std::vector<Row> all = {
    ROW("add", "rc rc", "x + y", x + y),
    ROW("add_row", "rc c", "x + y", x + y),
    ROW("add_outer", "r1 c", "x + y", x + y),
    ROW("sub", "rc rc", "x - y", x - y),
    ROW("mul", "rc rc", "x * y", x * y),
    ROW("mul_column", "rc r1", "x * y", x * y),
    ROW("mul_number", "rc", "x * 2.5", x * 2.5),
    ROW("div", "rc rc+", "x / y", x / y),
    ROW("numbers_first", "rc+", "1 + (2 - 3 / x)", 1 + (2 - 3 / x)),
    ROW("neg", "rc", "-x", -x),
    ROW("square", "rc", "x.square()", square(x)),
    ROW("pow", "rc+ rc", "x.pow(y)", pow(x, y)),
    ROW("pow_number", "rc+", "x.pow(1.7)", pow(x, 1.7)),
    ROW("pow_cube", "rc", "x.pow(3)", pow(x, 3)),
    ROW("pow_of_number", "rc", "torch.pow(2, x)", pow(2, x)),
    ROW("minimum", "rc rc", "x.minimum(y)", minimum(x, y)),
    ROW("maximum", "rc rc", "x.maximum(y)", maximum(x, y)),
    ROW("clamp", "rc", "x.clamp(-1, 0.5)", clamp(x, -1, 0.5)),
    ROW("add_in_place", "rc rc", "x.clone().add_(y)", after(x.clone(), [&](Tensor& t) { t += y; })),
    ROW("sub_in_place", "rc c", "x.clone().sub_(y)", after(x.clone(), [&](Tensor& t) { t -= y; })),
    ROW("mul_in_place", "rc rc", "x.clone().mul_(y)", after(x.clone(), [&](Tensor& t) { t *= y; })),
    ROW("div_in_place", "rc rc+", "x.clone().div_(y)", after(x.clone(), [&](Tensor& t) { t /= y; })),

    ROW("where", "rc? rc rc", "torch.where(x, y, z)", where(x, y, z)),
    ROW("masked_fill", "rc rc?", "x.masked_fill(y, 7)", masked_fill(x, y, 7)),
    ROW("eq", "rc<3 rc<3", "x == y", x == y),
    ROW("ne", "rc<3 rc<3", "x != y", x != y),
    ROW("lt", "rc rc", "x < y", x < y),
    ROW("le", "rc<3 rc<3", "x <= y", x <= y),
    ROW("gt", "rc", "x > 0.5", x > 0.5),
    ROW("ge", "rc<3 rc<3", "x >= y", x >= y),
    ROW("logical_and", "rc? rc?", "x.logical_and(y)", x && y),
    ROW("logical_or", "rc? rc?", "x.logical_or(y)", x || y),
    ROW("logical_xor", "rc? rc?", "x.logical_xor(y)", logical_xor(x, y)),
    ROW("logical_not", "rc?", "x.logical_not()", !x),
    ROW("isnan", "rc", "x.sqrt().isnan()", isnan(sqrt(x))),
    ROW("isinf", "rc rc<2", "(x / y).isinf()", isinf(x / y)),
    ROW("isfinite", "rc rc<2", "(x / y).isfinite()", isfinite(x / y)),
    ROW("to_int64", "rc", "x.to(torch.int64)", x.to(kInt64)),
    ROW("to_float64", "rc", "x.to(torch.float64, False, True)", x.dtype() == kFloat64 ? x.clone() : x.to(kFloat64)),

    ROW("abs", "rc", "x.abs()", abs(x)),
    ROW("sign", "rc", "x.sign()", sign(x)),
    ROW("floor", "rc", "x.floor()", floor(x)),
    ROW("ceil", "rc", "x.ceil()", ceil(x)),
    ROW("relu", "rc", "x.relu()", relu(x)),
    ROW("exp", "rc", "x.exp()", exp(x)),
    ROW("expm1", "rc", "x.expm1()", expm1(x)),
    ROW("log", "rc+", "x.log()", log(x)),
    ROW("log1p", "rc+", "x.log1p()", log1p(x)),
    ROW("sqrt", "rc+", "x.sqrt()", sqrt(x)),
    ROW("rsqrt", "rc+", "x.rsqrt()", rsqrt(x)),
    ROW("sin", "rc", "x.sin()", sin(x)),
    ROW("cos", "rc", "x.cos()", cos(x)),
    ROW("tanh", "rc", "x.tanh()", tanh(x)),
    ROW("erf", "rc", "x.erf()", erf(x)),
    ROW("sigmoid", "rc", "x.sigmoid()", sigmoid(x)),
    ROW("softplus", "rc", "F.softplus(x)", softplus(x)),
    ROW("silu", "rc", "F.silu(x)", silu(x)),
    ROW("gelu", "rc", "F.gelu(x)", gelu(x)),
    ROW("gelu_tanh", "rc", "F.gelu(x, approximate='tanh')", gelu_tanh(x)),
    ROW("leaky_relu", "rc", "F.leaky_relu(x, 0.2)", leaky_relu(x, 0.2)),
    ROW("elu", "rc", "F.elu(x, 0.7)", elu(x, 0.7)),

    ROW("sum", "rc", "x.sum()", sum(x)),
    ROW("sum_rows", "rc", "x.sum(0)", sum(x, 0)),
    ROW("sum_columns", "rc", "x.sum(-1, True)", sum(x, -1, true)),
    ROW("sum_outer_axes", "r2c", "x.sum([0, 2])", sum(x, {0, 2})),
    ROW("sum_to", "rc", "x.sum_to_size([1, x.size(-1)])", sum_to(x, {1, x.dim() > 0 ? x.size(-1) : 1})),
    ROW("mean", "rc", "x.mean(1)", mean(x, 1)),
    ROW("var", "rc", "x.var(1, True)", var(x, 1)),
    ROW("std", "rc", "x.std(1, False, True)", backtape::std(x, 1, {.correction = 0, .keepdim = true})),
    ROW("amax", "rc", "x.amax(0)", amax(x, 0)),
    ROW("amin", "rc", "x.amin(-1)", amin(x, -1)),
    ROW("all", "r2?", "x.all(1)", backtape::all(x, 1)),
    ROW("any", "2c?", "x.any(0)", any(x, 0)),
    ROW("logsumexp", "rc", "x.logsumexp(-1)", logsumexp(x, -1)),
    ROW("norm", "rc", "x.norm(2, -1)", norm(x, 2, -1)),
    ROW("norm_3", "rc", "x.norm(3)", norm(x, 3)),
    ROW("cumsum", "rc", "x.cumsum(1)", cumsum(x, 1)),
    ROW("cumsum_rows", "rc", "x.cumsum(-2)", cumsum(x, -2)),
    ROW("max", "rc", "x.max(1).values", max(x, 1).values),
    ROW("min_indices", "rc", "x.min(-2, True).indices", min(x, -2, true).indices),
    ROW("argmax", "rc", "x.argmax(1)", argmax(x, 1)),
    ROW("argmin", "rc", "x.argmin()", argmin(x)),
    ROW("topk", "rc", "x.topk(3, 1).values", topk(x, 3, 1).values),
    ROW("sort", "rc", "x.sort(1).values", sort(x, 1).values),
    ROW("softmax", "rc", "x.softmax(-1)", softmax(x, -1)),
    ROW("softmax_rows", "rc", "x.softmax(0)", softmax(x, 0)),
    ROW("log_softmax", "rc", "x.log_softmax(-1)", log_softmax(x, -1)),

    ROW("reshape", "rc", "x.reshape([-1])", x.reshape({-1})),
    ROW("flatten", "r2c", "x.flatten(1)", x.flatten(1)),
    ROW("transpose", "rc", "x.transpose(0, 1)", x.transpose(0, 1)),
    ROW("permute", "r2c", "x.permute([2, 0, 1])", x.permute({2, 0, 1})),
    ROW("squeeze", "r1c", "x.squeeze(1)", x.squeeze(1)),
    ROW("unsqueeze", "rc", "x.unsqueeze(-1)", x.unsqueeze(-1)),
    ROW("expand", "r1c", "x.expand([2, -1, 3, -1])", x.expand({2, -1, 3, -1})),
    ROW("slice", "rc", "x[1:, :-1:2]", x[{Slice(1), Slice(None, -1, 2)}]),
    ROW("select", "rc", "x[..., None, -1]", x[{Ellipsis, None, -1}]),
    ROW("contiguous", "rc", "x.transpose(0, 1).contiguous()", x.transpose(0, 1).contiguous()),
    ROW("clone", "rc", "x.clone()", x.clone()),
    ROW("copy", "rc c", "x.clone().copy_(y)", x.clone().copy_(y)),
    ROW("assign_slice", "rc r1", "assigned(x.clone(), y)", after(x.clone(), [&](Tensor& t) { t[{Slice(), Slice(None, None, 2)}] = y; })),
    ROW("cat", "rc rk", "torch.cat([x, y, x], 1)", cat({x, y, x}, 1)),
    ROW("stack", "rc rc", "torch.stack([x, y], 0)", stack({x, y})),
    ROW("split", "rc", "x.split(3, 1)[-1]", split(x, 3, 1).back()),
    ROW("chunk", "rc", "x.chunk(2, 1)[0]", chunk(x, 2, 1)[0]),
    ROW("unbind", "r2c", "x.unbind(1)[1]", unbind(x, 1)[1]),
    ROW("pad", "rc", "torch.constant_pad_nd(x, [2, -1, 0, 1], 0.5)", pad(x, {2, -1, 0, 1}, 0.5)),
    ROW("flip", "rc", "x.flip([0, 1])", flip(x, {0, 1})),
    ROW("tril", "rc", "x.tril(1)", tril(x, 1)),
    ROW("triu", "rc", "x.triu()", triu(x)),
    ROW("index_select", "rc r<r", "x.index_select(-2, y)", index_select(x, -2, y)),
    ROW("index_select_columns", "rc c<c", "x.index_select(1, y)", index_select(x, 1, y)),
    ROW("index_by_tensors", "rc r<r r<c", "x[y, z]", x[{y, z}]),
    ROW("index_add", "rc r<r rc", "x.index_add(-2, y, z)", index_add(x, -2, y, z)),
    ROW("gather", "rc rc<c", "x.gather(1, y)", gather(x, 1, y)),
    ROW("scatter_add", "rc rc<c rc", "x.scatter_add(1, y, z)", scatter_add(x, 1, y, z)),
    ROW("one_hot", "rc<3", "F.one_hot(x, 3)", one_hot(x, 3)),
    ROW("nonzero", "rc?", "x.nonzero()", nonzero(x)),
    ROW("masked_select", "rc rc?", "x.masked_select(y)", masked_select(x, y)),
    ROW("index_by_mask", "rc r?", "x[y]", x[y]),

    ROW("matmul", "rc ck", "x.matmul(y)", matmul(x, y)),
    ROW("matmul_dot", "c c", "x.matmul(y)", matmul(x, y)),
    ROW("matmul_vector", "rc c", "x.matmul(y)", matmul(x, y)),
    ROW("matmul_row", "r rc", "x.matmul(y)", matmul(x, y)),
    ROW("matmul_batches", "21rc 3ck", "x.matmul(y)", matmul(x, y)),
    ROW("linear", "rc kc k", "F.linear(x, y, z)", linear(x, y, z)),
    ROW("linear_sequence", "2rc kc", "F.linear(x, y)", linear(x, y)),

    ROW("conv1d", "2cr kc2 k", "F.conv1d(x, y, z, 2, 1)", conv1d(x, y, z, {.stride = 2, .padding = 1})),
    ROW("conv2d", "2crk 9c33 9", "F.conv2d(x, y, z, 1, 1)", conv2d(x, y, z, {.padding = 1})),
    ROW("conv2d_options", "r67c 4323", "F.conv2d(x, y, None, [2, 3], [0, 2], [2, 1], 2)",
        conv2d(x, y, {}, {.stride = {2, 3}, .padding = {0, 2}, .dilation = {2, 1}, .groups = 2})),
    ROW("conv2d_depthwise", "2crk c133 c", "F.conv2d(x, y, z, 1, 1, 1, y.size(0) if y.dim() else 1)",
        conv2d(x, y, z, {.padding = 1, .groups = y.dim() > 0 ? y.size(0) : 1})),
    ROW("conv2d_pointwise", "2crk 7c11", "F.conv2d(x, y)", conv2d(x, y)),
    ROW("max_pool1d", "2rc", "F.max_pool1d(x, 3, 2, 1)", max_pool1d(x, 3, {.stride = 2, .padding = 1})),
    ROW("max_pool2d", "2crk", "F.max_pool2d(x, 2)", max_pool2d(x, 2)),
    ROW("max_pool2d_options", "rc5k", "F.max_pool2d(x, [2, 3], 1, 1, [2, 1])", max_pool2d(x, {2, 3}, {.stride = 1, .padding = 1, .dilation = {2, 1}})),
    ROW("avg_pool1d", "2rc", "F.avg_pool1d(x, 2)", avg_pool1d(x, 2)),
    ROW("avg_pool2d", "2crk", "F.avg_pool2d(x, 3, 2, 1)", avg_pool2d(x, 3, {.stride = 2, .padding = 1})),
    ROW("layer_norm", "rc c c", "F.layer_norm(x, x.shape[-1:], y, z)", layer_norm(x, x.shape().part(std::max<int64_t>(x.dim() - 1, 0), x.dim()), y, z)),
    ROW("layer_norm_plain", "r23", "F.layer_norm(x, [2, 3])", layer_norm(x, {2, 3})),
    ROW("batch_norm", "rc c c", "F.batch_norm(x, None, None, y, z, True)", batch_norm(x, {}, {}, y, z, {.training = true})),
    ROW("batch_norm_images", "2crk c c", "F.batch_norm(x, None, None, y, z, True)", batch_norm(x, {}, {}, y, z, {.training = true})),
    ROW("batch_norm_eval", "rck c% c% c c", "F.batch_norm(x, y, z, w, v)", batch_norm(x, y, z, w, v)),
    ROW("lstm_recurrence", "kr8 82 r2 r2", "lstm_recurrence(x, y, z, w)", lstm_recurrence(x, y, z, w)),
    ROW("gru_recurrence", "kr6 62 r2 6", "gru_recurrence(x, y, z, w)", gru_recurrence(x, y, z, w)),
    ROW("embedding", "rc k2<r", "F.embedding(y, x)", embedding(y, x)),
    ROW("attention", "2rk 2ck 2c3", "F.scaled_dot_product_attention(x, y, z)", scaled_dot_product_attention(x, y, z)),
    ROW("attention_causal", "12ck 12ck 12ck", "F.scaled_dot_product_attention(x, y, z, is_causal=True)",
        scaled_dot_product_attention(x, y, z, {.is_causal = true})),
    ROW("attention_masked", "2rk 2ck 2ck rc?", "F.scaled_dot_product_attention(x, y, z, w, scale=0.3)",
        scaled_dot_product_attention(x, y, z, {.attn_mask = w, .scale = 0.3})),
    ROW("attention_biased", "2rk 2ck 2ck rc", "F.scaled_dot_product_attention(x, y, z, w)", scaled_dot_product_attention(x, y, z, {.attn_mask = w})),

    ROW("cross_entropy", "rc r<c", "F.cross_entropy(x, y)", nn::cross_entropy(x, y)),
    ROW("cross_entropy_options", "rc r<c c%", "F.cross_entropy(x, y, z, ignore_index=1, label_smoothing=0.2)",
        nn::cross_entropy(x, y, {.weight = z, .ignore_index = 1, .label_smoothing = 0.2})),
    ROW("cross_entropy_soft", "rc rc+ c%", "F.cross_entropy(x, y, z, label_smoothing=0.2)", nn::cross_entropy(x, y, {.weight = z, .label_smoothing = 0.2})),
    ROW("cross_entropy_grid", "rck rk<c", "F.cross_entropy(x, y, reduction='none')", nn::cross_entropy(x, y, {.reduction = Reduction::None})),
    ROW("nll_loss", "rc r<c c%", "F.nll_loss(x, y, z, reduction='sum')", nn::nll_loss(x, y, {.weight = z, .reduction = Reduction::Sum})),
    ROW("binary_cross_entropy", "rc rc% c% c%", "F.binary_cross_entropy_with_logits(x, y, z, pos_weight=w)",
        nn::binary_cross_entropy_with_logits(x, y, {.weight = z, .pos_weight = w})),
    ROW("mse_loss", "rc rc", "F.mse_loss(*same_shape(x, y))", nn::mse_loss(x, y)),
    ROW("l1_loss", "rc rc", "F.l1_loss(*same_shape(x, y), reduction='sum')", nn::l1_loss(x, y, {Reduction::Sum})),
    ROW("huber_loss", "rc rc", "F.huber_loss(*same_shape(x, y), 'none', 0.8)", nn::huber_loss(x, y, {Reduction::None, 0.8})),
    ROW("multi_margin_loss", "rc r<c", "F.multi_margin_loss(x, y, 1, 0.7, reduction='none')", nn::multi_margin_loss(x, y, {0.7, Reduction::None})),
  };
  // clang-format on
  return all;
}

}  // namespace backtape::table
