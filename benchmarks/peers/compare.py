"""Times backtape beside PyTorch, LibTorch and JAX, in one run: compare.py [GROUP | NAME]..."""

import os
import statistics
import sys

from peers import CORES, HERE, Word, backtape_times, json_lines, libtorch_program, python

GROUPS = {
    "workloads": "classic_mlp wide_mlp spiral cnn transformer predict_one scalar_chain gaussian_process",
    "transforms": "ode_gradient ode_jacobian per_sample",
    "models": "odd_widths batch_1 batch_7 batch_2048 float64 residual_cnn depthwise small_lstm hand_loss"
    " physics embedding",
    "large": "resnet gpt lstm vgg mobile_net vit gru mlp_2048 unet",
}


def peer_commands(name: str) -> list[list[Word]]:
    threads = sorted({"1", CORES})
    eager: list[Word] = [python("torch"), HERE / "with_torch.py", "eager", CORES]
    if name in ("gpt", "gaussian_process"):
        return [eager]
    if name in GROUPS["large"].split():
        return [[python("torch"), HERE / "models.py", CORES]]
    if name in GROUPS["models"].split():
        return [[python("torch"), HERE / "models.py", count] for count in threads]
    if name in GROUPS["transforms"].split():  # PyTorch takes several times as long
        return (
            [[python("jax"), HERE / "with_jax.py", "jit"]]
            if name == "per_sample"
            else [[python("jax"), HERE / "programs_in_jax.py"]]
        )
    data = os.environ.get("MNIST_DIR", "/usr/share/datasets/fashion-mnist")
    commands: list[list[Word]] = [[libtorch_program(HERE / "with_libtorch.cpp"), count, data] for count in threads]
    commands.append(eager)
    # A scanned convolution is ten times slower than a jitted one.
    return commands + [[python("jax"), HERE / "with_jax.py", mode] for mode in ["jit", "scan"][: 1 + (name != "cnn")]]


def main() -> None:
    ratios = []
    for name in [name for word in sys.argv[1:] or ["workloads"] for name in GROUPS.get(word, word).split()]:
        rows = [row for command in peer_commands(name) for row in json_lines(*command, name)]
        best = min(rows, key=lambda row: row["us"])
        (ours,) = backtape_times(f"^(workload|model)/{name}/", "--benchmark_repetitions=5").values()
        ratios.append(best["us"] / ours)
        print(
            f"{name:14}{best['peer']:18}{best['us']:10.5g} us   backtape {ours:8.5g} us {ratios[-1]:6.2f}x", flush=True
        )
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
