"""Times compiled functions beside eager ones and jax.jit, in one run: programs.py [PART OF A NAME]"""

import sys

from peers import HERE, backtape_times, json_lines, python


def main() -> None:
    part = sys.argv[1] if len(sys.argv) > 1 else ""
    times = backtape_times(f"^program/[^/]*{part}[^/]*/(eager|compiled|first_call)", "--benchmark_min_time=0.2")
    names = [name.split("/")[1] for name in times if name.endswith("/eager")]
    jax = {row["workload"]: row["us"] for row in json_lines(python("jax"), HERE / "programs_in_jax.py", *names)}
    print(
        f"{'':32}{'eager, us':>12}{'compiled':>12}{'jax.jit':>12}{'over eager':>12}{'over JAX':>12}{'first call':>12}"
    )
    for name in names:
        eager, compiled, first = (times[f"program/{name}/{way}"] for way in ("eager", "compiled", "first_call"))
        ratios = "".join(f"{ratio:11.2f}x" for ratio in (eager / compiled, jax[name] / compiled, first / eager))
        print(f"{name:32}{eager:12.5g}{compiled:12.5g}{jax[name]:12.5g}{ratios}")


if __name__ == "__main__":
    main()
