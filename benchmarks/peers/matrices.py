"""Times decompositions beside PyTorch in float64, on 10,000 small matrices and on one large: matrices.py [NAME]..."""

import json
import sys
import timeit
from functools import partial

from peers import backtape_times, json_lines, python

NAMES = ["cholesky", "solve", "solve_triangular", "inv", "slogdet", "qr", "eigh", "svd", "lstsq", "matrix_exp"]


def time_in_pytorch(names: list[str]) -> None:
    import torch

    for count, size in (10000, 3), (1, 2000):
        a = torch.randn(count, size, size, dtype=torch.float64)
        definite = a @ a.mT / size + torch.eye(size)
        arguments = {"solve": [definite, a[..., :1]], "solve_triangular": [definite, a], "lstsq": [a, a[..., :1]]}
        arguments |= {"cholesky": [definite], "inv": [definite], "eigh": [definite], "matrix_exp": [a / size]}
        for name in names:
            options = {"upper": False} if name == "solve_triangular" else {}
            call = partial(getattr(torch.linalg, name), *arguments.get(name, [a]), **options)
            seconds = timeit.timeit(call, number=1)
            seconds = seconds if seconds > 1 else min(timeit.repeat(call, number=1, repeat=3))
            print(json.dumps({"name": f"linalg/{name}/{size}", "us": seconds * 1e6}))


def main() -> None:
    if sys.argv[1:2] == ["--in-pytorch"]:
        return time_in_pytorch(sys.argv[2:])
    for row in json_lines(python("torch"), __file__, "--in-pytorch", *(sys.argv[1:] or NAMES)):
        (ours,) = backtape_times(f"^{row['name']}/", "--benchmark_min_time=0.3").values()
        print(f"{row['name']:30}{row['us'] / 1e3:10.4g} ms   backtape {ours / 1e3:8.4g} ms {row['us'] / ours:6.2f}x")


if __name__ == "__main__":
    main()
