"""Times the op table beside LibTorch, forward and backward: sweep.py [float32 | float64] [PATTERN]"""

import re
import statistics
import sys
from collections import defaultdict

from peers import BUILD, HERE, HOME, backtape_times, json_lines, libtorch_program, output

SIZES = [(3, 4, 3), (100, 100, 100), (3200, 3200, 320)]
SPELLINGS = {
    r"torch\.(int|float)(\d+)": lambda m: f"torch::k{m[1].title()}{m[2]}",
    r"F\.(conv|max_pool|avg_pool|layer_norm|linear|one_hot|scaled|soft|silu|gelu|leaky|elu)": r"torch::\1",
    r"F\.(mish|hardswish|relu6|glu|prelu|cosine|pad|pixel|adaptive|rms_norm|group_norm|binary)": r"torch::\1",
    r"F\.cross_entropy": "torch::cross_entropy_loss",
    r"torch\.linalg\.": "torch::linalg_",
    r"'([^']*)'": r'"\1"',
    r"torch\.": "torch::",
    r"(.*)\.values$": r"std::get<0>(\1)",
    r"(.*)\.indices$": r"std::get<1>(\1)",
    r"\)\[-1\]$": ").back()",
    r"([( ])\[([^]]*)\]": r"\1at::IntArrayRef{\2}",
    r"at::IntArrayRef(?=\{[x-z])": "at::TensorList",
    r"\w+=": "",
    r"x\.shape\[-1:\]": "x.size(-1)",
    "True": "true",
    "False": "false",
    "None": "{}",
}

# The rows whose PyTorch expression has no direct spelling in C++.
BY_HAND = {
    "slice": "x.slice(0, 1).slice(1, 0, -1, 2)",
    "select": "x.select(-1, -1).unsqueeze(-1)",
    "assign_slice": "x.clone().index_put_({Slice(), Slice(None, None, 2)}, y)",
    "index_by_tensors": "x.index({y, z})",
    "index_by_mask": "x.index({y})",
    "conv2d_depthwise": "torch::conv2d(x, y, z, 1, 1, 1, y.size(0))",
    "batch_norm": "torch::batch_norm(x, y, z, {}, {}, true, 0.1, 1e-5, false)",
    "batch_norm_images": "torch::batch_norm(x, y, z, {}, {}, true, 0.1, 1e-5, false)",
    "batch_norm_eval": "torch::batch_norm(x, w, v, y, z, false, 0.1, 1e-5, false)",
    "lstm_recurrence": "lstm_recurrence(x, y, z, w)",
    "gru_recurrence": "gru_recurrence(x, y, z, w)",
    "polygamma": "torch::polygamma(2, x)",
    "logsigmoid": "torch::log_sigmoid(x)",
    "normalize": "torch::nn::functional::normalize(x)",
    "assign_rows": "x.clone().index_put_({y}, z)",
    "slogdet": "std::get<1>(torch::linalg_slogdet(regular(x)))",
    "lstsq": "std::get<0>(torch::linalg_lstsq(graded(x), y))",
    "adaptive_max_pool2d": "std::get<0>(torch::adaptive_max_pool2d(x, {2, 3}))",
    "conv2d_same": 'torch::conv2d(x, y, {}, {1, 1}, "same", {1, 2})',
    "interpolate_nearest": "torch::upsample_nearest2d(x, std::nullopt, std::vector{2.0, 1.5})",
    "interpolate_linear": "torch::upsample_linear1d(x, at::IntArrayRef{7}, true)",
    "interpolate_bilinear": "torch::upsample_bilinear2d(x, std::nullopt, false, std::vector{2.0, 2.0})",
    "interpolate_trilinear": "torch::upsample_trilinear3d(x, at::IntArrayRef{3, 4, 3}, false)",
    "instance_norm": "torch::instance_norm(x, {}, {}, {}, {}, true, 0.1, 1e-5, false)",
    "attention_grouped": "torch::scaled_dot_product_attention(x, y, z, {}, 0, false, std::nullopt, true)",
    "kl_div": "torch::kl_div(x, y, Sum) / x.size(0)",
    "smooth_l1_loss": "torch::smooth_l1_loss(x, y, Mean, 0.8)",
    "embedding": "torch::embedding(x, y)",
    "attention_causal": "torch::scaled_dot_product_attention(x, y, z, {}, 0, true)",
    "attention_masked": "torch::scaled_dot_product_attention(x, y, z, w, 0, false, 0.3)",
    "cross_entropy_options": "torch::cross_entropy_loss(x, y, z, Mean, 1, 0.2)",
    "cross_entropy_soft": "torch::cross_entropy_loss(x, y, z, Mean, -100, 0.2)",
    "cross_entropy_grid": "torch::cross_entropy_loss(x, y, {}, kEach)",
    "nll_loss": "torch::nll_loss(x, y, z, Sum)",
    "binary_cross_entropy": "torch::binary_cross_entropy_with_logits(x, y, z, w)",
    "mse_loss": "torch::mse_loss(x, y)",
    "l1_loss": "torch::l1_loss(x, y, Sum)",
    "huber_loss": "torch::huber_loss(x, y, kEach, 0.8)",
    "multi_margin_loss": "torch::multi_margin_loss(x, y, 1, 0.7, {}, kEach)",
}


def as_cpp(expression: str) -> str:
    for pattern, replacement in SPELLINGS.items():
        expression = re.sub(pattern, replacement, expression)  # type: ignore[call-overload]
    return expression


def libtorch_times(dtype: str, pattern: str) -> dict[str, float]:
    calls = []
    for size in SIZES:
        for row in json_lines(BUILD / "tests/table/list_cases", *map(str, size)):
            expression = BY_HAND.get(row["op"]) or as_cpp(row["torch"])
            inputs = ", ".join(
                f"{{{{{str(shape)[1:-1]}}}, {low}, {high}, '{kind}'}}" for shape, low, high, kind in row["inputs"]
            )
            calls.append(f'ROW("op/{row["op"]}/{"x".join(map(str, size))}", ({expression}), {inputs});\n')
    source, text = HOME / "sweep.cpp", (HERE / "sweep.cpp.in").read_text().replace("@ROWS@", "".join(calls))
    if not source.exists() or source.read_text() != text:
        source.write_text(text)
    lines = output(libtorch_program(source), dtype, pattern).splitlines()
    return {name: float(time) for name, time in map(str.split, lines)}


def main() -> None:
    dtype = sys.argv[1] if len(sys.argv) > 1 else "float32"
    pattern = sys.argv[2] if len(sys.argv) > 2 else "^op/"
    theirs = libtorch_times(dtype, pattern)
    ours = backtape_times(pattern, "--benchmark_min_time=0.02", f"--dtype={dtype}")
    ratios = {name: time / ours[name] for name, time in theirs.items() if name in ours}
    by_size = defaultdict(list)
    for name, ratio in sorted(ratios.items(), key=lambda item: item[1]):
        by_size[name.split("/")[2]].append(ratio)
        if ratio < 0.8:
            print(f"{name:70}{theirs[name]:12.5g} us   backtape {ours[name]:10.5g} us {ratio:6.2f}x")
    for size, values in sorted(by_size.items()):
        print(f"{size}: geometric mean {statistics.geometric_mean(values):.2f}x over {len(values)} timings")


if __name__ == "__main__":
    main()
