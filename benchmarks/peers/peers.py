"""Installs PyTorch and JAX from conda-forge, and runs them and backtape-bench."""

import json
import os
import pathlib
import statistics
import subprocess
import sys
from collections import defaultdict
from typing import Any

HERE = pathlib.Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build" / "release"
HOME = pathlib.Path(os.environ.get("PEERS_HOME", "~/.cache/backtape-peers")).expanduser()
PACKAGES = {"torch": ["pytorch-cpu=2.14", "numpy", "pandas"], "jax": ["jax=0.10", "numpy"]}
CORES = str(len(os.sched_getaffinity(0)))
Word = str | pathlib.Path


def output(*command: Word) -> str:
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, env=environment).stdout


def json_lines(*command: Word) -> list[Any]:
    return [json.loads(line) for line in output(*command).splitlines()]


def python(name: str) -> pathlib.Path:
    if not (HOME / name / "bin/python").exists():
        print(f"installing {name} under {HOME}, with micromamba", file=sys.stderr)
        output("micromamba", "create", "-y", "-q", "-p", HOME / name, "-c", "conda-forge", *PACKAGES[name])
    return HOME / name / "bin/python"


def libtorch_program(source: pathlib.Path) -> pathlib.Path:
    torch, program = python("torch").parents[1], HOME / source.stem
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        includes = [f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include"]
        libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib,--allow-shlib-undefined", "-ltorch_cpu", "-lc10", "-lz"]
        output("g++", "-std=c++20", "-O2", source, "-o", program, *includes, *libraries)
    return program


def backtape_times(pattern: str, *flags: str) -> dict[str, float]:
    """The median microseconds of each benchmark that matches."""
    report = output(BUILD / "bin/backtape-bench", f"--benchmark_filter={pattern}", "--benchmark_format=json", *flags)
    times = defaultdict(list)
    for run in json.loads(report)["benchmarks"]:
        if run.get("error_occurred"):
            sys.exit(f"{run['name']}: {run['error_message']}")
        if run["run_type"] == "iteration":
            times[run["name"].removesuffix("/real_time")].append(run["real_time"])
    return {name: statistics.median(values) for name, values in times.items()}
