"""Times the readers beside pandas and NumPy, on the training set and on ten copies of it.

Run it with a Python that has both, such as the one that compare.py installs for PyTorch.
"""

import gzip
import pathlib
import tempfile
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
from peers import BUILD, json_lines
from workloads import MNIST, Array


def unpacked(name: str, header: int) -> Array:
    return np.frombuffer(gzip.decompress((MNIST / name).read_bytes()), np.uint8, offset=header)


def compare(path: pathlib.Path, read: Callable[[pathlib.Path], Array], repeats: int, *flags: str) -> None:
    """Both sides read the file, and then the largest value, so that every byte is touched."""
    theirs = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        read(path).max()
        theirs = min(theirs, time.perf_counter() - start)
    runs = [json_lines(BUILD / "bin/backtape-bench", "--read", path, *flags)[0] for _ in range(repeats)]
    ours = min(runs, key=lambda run: run["seconds"])
    times = f"peer {theirs:7.3f} s   backtape {ours['seconds']:7.3f} s {theirs / ours['seconds']:5.2f}x"
    print(f"{path.name:18}{times}   peak {ours['peak_mb']:.0f} MB for {ours['result_mb']:.0f} MB", flush=True)
    path.unlink()


def compare_all(folder: pathlib.Path, copies: int) -> None:
    once, labels = (
        unpacked("train-images-idx3-ubyte.gz", 16).reshape(-1, 784),
        unpacked("train-labels-idx1-ubyte.gz", 8),
    )
    images, stem = np.tile(once, (copies, 1)), folder / f"x{copies}"
    idx = bytes([0, 0, 8, 2]) + np.array(images.shape, ">u4").tobytes()
    stem.with_suffix(".idx").write_bytes(idx + images.tobytes())
    compare(stem.with_suffix(".idx"), lambda path: np.fromfile(path, np.uint8, offset=12), 5)
    stem.with_suffix(".idx.gz").write_bytes(gzip.compress(idx + images.tobytes(), 1))
    compare(stem.with_suffix(".idx.gz"), lambda path: np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8), 2)
    np.save(stem, images)
    compare(stem.with_suffix(".npy"), np.load, 5)
    for suffix, save in ((".npz", np.savez), (".packed.npz", np.savez_compressed)):
        save(stem.with_suffix(suffix), x=images)
        compare(stem.with_suffix(suffix), lambda path: np.load(path)["x"], 2)
    words = np.array([str(value) for value in range(256)], object)
    rows = "".join(",".join(words[row]) + "\n" for row in np.column_stack([labels, once]))
    stem.with_suffix(".csv").write_text("label," + ",".join(f"pixel{i}" for i in range(784)) + "\n" + rows * copies)
    compare(stem.with_suffix(".csv"), lambda path: pd.read_csv(path).max(), 1 if copies > 1 else 3)


def compare_plain(folder: pathlib.Path, copies: int) -> None:
    """Measurements beside a column of text, in a long table and a wide one."""
    random = np.random.default_rng(0)
    for name, shape in (("long", (100_000 * copies, 20)), ("wide", (20 * copies, 100_000))):
        path = folder / f"x{copies}.{name}.csv"
        with path.open("w") as file:
            file.write("kind," + ",".join(f"gene{i}" for i in range(shape[1])) + "\n")
            np.savetxt(file, random.normal(size=shape), fmt="ash" + ",%.4f" * shape[1])
        compare(path, lambda path: pd.read_csv(path).iloc[:, 1:].to_numpy(), 1 if copies > 1 else 3, "--plain")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for count in (1, 10):
            compare_all(pathlib.Path(scratch), count)
            compare_plain(pathlib.Path(scratch), count)
