"""Times the op table beside LibTorch, forward and backward: sweep.py [float32 | float64] [PATTERN]

Rows whose PyTorch expression is not also C++ are left out, and named.
"""

import re
import statistics
import sys
from collections import defaultdict

from peers import BUILD, HERE, HOME, backtape_times, json_lines, libtorch_program, output

SIZES = [(3, 4, 3), (100, 100, 100), (3200, 3200, 320)]
SPELLINGS = {
    r"torch\.(int|float)(\d+)": lambda m: f"torch::k{m[1].title()}{m[2]}",
    r"F\.(conv|max_pool|avg_pool|layer_norm|linear|one_hot|scaled|soft|silu|gelu|leaky|elu)": r"torch::\1",
    r"F\.cross_entropy": "torch::cross_entropy_loss",
    r"torch\.": "torch::",
    r"(.*)\.values$": r"std::get<0>(\1)",
    r"(.*)\.indices$": r"std::get<1>(\1)",
    r"\)\[-1\]$": ").back()",
    r"([( ])\[([^]]*)\]": r"\1at::IntArrayRef{\2}",
    r"(cat|stack)\(at::IntArrayRef": r"\1(",
    r"approximate='tanh'": '"tanh"',
    r"x\.shape\[-1:\]": "x.size(-1)",
    "True": "true",
    "False": "false",
    "None": "{}",
}


def as_cpp(expression: str) -> str | None:
    for pattern, replacement in SPELLINGS.items():
        expression = re.sub(pattern, replacement, expression)  # type: ignore[call-overload]
    return None if re.search(r"F\.|\w=|[xy]\[| if |assigned|lstm", expression) else expression


def libtorch_times(dtype: str, pattern: str) -> dict[str, float]:
    calls, skipped = [], set()
    for size in SIZES:
        for row in json_lines(BUILD / "tests/table/list_cases", *map(str, size)):
            if (expression := as_cpp(row["torch"])) is None:
                skipped.add(row["op"])
                continue
            inputs = ", ".join(
                f"{{{{{str(shape)[1:-1]}}}, {low}, {high}, '{kind}'}}" for shape, low, high, kind in row["inputs"]
            )
            calls.append(f'ROW("op/{row["op"]}/{"x".join(map(str, size))}", ({expression}), {inputs});\n')
    print("left out:", *sorted(skipped))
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
