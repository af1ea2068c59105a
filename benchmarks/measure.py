"""Clocks and memory gauges. Memory is read from /proc, so it needs Linux."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

WARM_UP = 3


def memory_mb(field: str, process: int | str = "self", file: str = "status") -> float:
    lines = Path(f"/proc/{process}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) * 1024 / 1e6


def add_clock(function: Callable[..., Any], spans: list[tuple[float, float]]) -> Callable[..., Any]:
    """Returns the function with a clock around it, which adds each call's start and end to `spans`."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        started, result = time.perf_counter(), function(*arguments, **keywords)
        spans.append((started, time.perf_counter()))
        return result

    return call


def median_gap(moments: Sequence[float]) -> float:
    """Returns the median time from the start of one step to that of the next, after the warm-up."""
    return statistics.median(later - earlier for earlier, later in pairwise(moments[WARM_UP:]))


def median_seconds(function: Callable[[], object], repeats: int, warm_up: int = 1) -> float:
    times = []
    for _ in range(warm_up + repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_up:])
