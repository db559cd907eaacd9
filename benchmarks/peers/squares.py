"""Times products of square matrices beside MKL, which conda-forge's PyTorch calls: squares.py"""

from peers import CORES, backtape_times, output, python

TIMER = """
import statistics, sys, timeit, torch
assert torch.backends.mkl.is_available()
size, dtype, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
a, b, c = torch.rand(3, int(size), int(size), dtype=getattr(torch, dtype))
print(1e6 * statistics.median(timeit.repeat(lambda: torch.mm(a, b, out=c), number=1, repeat=7)))
"""


def main() -> None:
    for dtype in ["float32", "float64"]:
        for size in [512, 1024, 2048, 3000]:
            theirs = float(output(python("torch"), "-c", TIMER, str(size), dtype, CORES))
            flags = [f"--shape={size},{size},{size}", f"--dtype={dtype}", "--benchmark_repetitions=3"]
            (ours,) = backtape_times("^op/matmul/.*/contiguous/forward", *flags).values()
            mkl, backtape = (2e-3 * size**3 / time for time in (theirs, ours))
            print(f"{dtype} {size:5}   MKL {mkl:4.0f} GFLOP/s   backtape {backtape:4.0f} {theirs / ours:6.2f}x")


if __name__ == "__main__":
    main()
