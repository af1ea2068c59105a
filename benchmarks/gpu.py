"""Times purestep's step and its peers on one GPU, and prints a Markdown table with the targets.

    python -m benchmarks.gpu [--device=cpu] [--compile_into=DIR]

`--device=cpu` shrinks everything and compiles nothing, and only shows that the code runs. It exits with 1 if
a step fails, but not if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.run import Bench
from benchmarks.workloads import Workload, write_data

_MOST_MEMORY = 1.15
_COMPILED = ("compiled", "reduce-overhead")


class Comparison(NamedTuple):
    """Two names from `gpu_cases.CASES`, and how many times as fast ours should be."""

    ours: str
    peer: str
    target: float


_BEST_OF_BOTH = Comparison(*_COMPILED, 0.95)
# By model and number of images.
COMPARISONS = {
    ("resnet", 32): [Comparison("graphs", "tuned eager", 2.5), _BEST_OF_BOTH],
    ("features", 32): [Comparison("graphs", "tuned eager", 4), _BEST_OF_BOTH],
    ("resnet", 40): [Comparison("scst", "classic SCST", 15)],
    ("resnet", 256): [
        Comparison("graphs", "tuned eager", 0.95),
        Comparison("8 shards", "tuned eager", 0.65),
        Comparison("compiled", "tuned eager", 1.25),
        _BEST_OF_BOTH,
    ],
}


def size_workload(bench: Bench, model: str, images: int) -> Workload:
    if bench.quick:
        return replace(bench.work(model), images=8, steps=1, image_size=40)
    return replace(bench.work(model), images=images, steps=3 if images == 40 else 10)


def measure(bench: Bench, work: Workload, device: str, names: list[str]) -> dict[str, Any]:
    try:
        return bench.case("gpu_cases.measure_all", work, device, *names)
    except SystemExit as crash:
        return {name: {"error": str(crash)} for name in names}


def compile_all(bench: Bench, device: str, cache: Path) -> None:
    """Fills an Inductor cache, all cases at once. What it chose by timing a busy GPU isn't kept."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    with ThreadPoolExecutor(2 * len(COMPARISONS)) as pool:
        for size, comparisons in COMPARISONS.items():
            if _BEST_OF_BOTH not in comparisons:
                continue
            for name in _COMPILED:
                pool.submit(measure, bench, replace(size_workload(bench, *size), steps=1), device, [name])
    for choice in cache.rglob("*.best_config"):
        choice.unlink()


def format_rows(title: str, comparison: Comparison, results: dict[str, Any]) -> Iterator[list[str]]:
    ours, peer = results[comparison.ours], results[comparison.peer]
    title = f"{title}, {comparison.ours}"
    if "error" in ours or "error" in peer:
        first, second = ("FAILED" if "error" in side else "" for side in (ours, peer))
        yield [title, first, comparison.peer, second, "", ""]
        return
    speed = peer["seconds"] / ours["seconds"]
    first, second = (f"{side['seconds'] * 1000:.1f} ms" for side in (ours, peer))
    verdict = f"{comparison.target}: {'met' if speed >= comparison.target else 'missed'}"
    yield [title, first, comparison.peer, second, f"{speed:.2f} times as fast", verdict]
    for kind in ("peak memory", "peak while capturing"):
        if kind in ours and comparison.ours == "graphs" and title.startswith("resnet"):
            size = ours[kind] / peer["peak memory"]
            first, second = f"{ours[kind]:,.0f} MB", f"{peer['peak memory']:,.0f} MB"
            verdict = f"at most {_MOST_MEMORY}: {'met' if size <= _MOST_MEMORY else 'missed'}"
            yield [
                f"{title}, {kind}",
                first,
                comparison.peer,
                second,
                f"{size:.2f} times as much",
                verdict,
            ]


def print_table(bench: Bench, device: str) -> int:
    """Returns the number of steps that failed."""
    if bench.quick:
        print("These are shrunken steps on the CPU, so the figures mean nothing.")
    print("| Work | purestep | Against | Its figure | Ratio | Target |\n|---|---|---|---|---|---|")
    failures = 0
    for (model, images), comparisons in COMPARISONS.items():
        comparisons = [
            comparison for comparison in comparisons if not (bench.quick and comparison.ours in _COMPILED)
        ]
        names = list(
            dict.fromkeys(name for comparison in comparisons for name in (comparison.ours, comparison.peer))
        )
        results = measure(bench, size_workload(bench, model, images), device, names)
        for comparison in comparisons:
            for row in format_rows(f"{model}, {images} images", comparison, results):
                print(f"| {' | '.join(row)} |", flush=True)
        for name, result in results.items():
            if "error" in result:
                failures += 1
                print(f"{name} failed on {model}, {images} images:\n{result['error']}", file=sys.stderr)
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    parser.add_argument(
        "--compile_into", type=Path, metavar="DIR", help="only fills a TORCHINDUCTOR_CACHE_DIR"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PURESTEP_CACHE"] = f"{folder}/cache"
        bench = Bench(Path(folder), arguments.device == "cpu", None)
        # Reading the images isn't timed, so small files do.
        write_data(bench.folder / "data", 100 if bench.quick else 3000, bench.work("resnet").vocabulary, 48)
        if arguments.compile_into:
            compile_all(bench, arguments.device, arguments.compile_into)
        elif print_table(bench, arguments.device):
            sys.exit(1)


if __name__ == "__main__":
    main()
