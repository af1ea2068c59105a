"""Times purestep and its peers in turn, each in its own process, and prints a Markdown table.

    python -m benchmarks.run [--only=SECTION]... [--quick]

It needs Linux and two idle cores. `--quick` shrinks everything, and only shows that the code runs.
The section `rows` is long and needs 5 GB of disk, so a full run leaves it out unless `--only` names it.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from benchmarks.case import measure
from benchmarks.containers import BATCH_SIZE, generate_samples
from benchmarks.measure import median_seconds
from benchmarks.workloads import Workload, make_captions, workload, write_data
from tests.commands import command
from tests.data.containers.writers import WRITERS

MODELS = ("resnet", "features")
Row = tuple[str, str, str, str, str]  # work, purestep, against, its figure, ratio


@dataclass(frozen=True)
class Bench:
    folder: Path
    quick: bool
    coco_captions: Path | None

    def work(self, model: str) -> Workload:
        return workload(model, self.quick)

    def case(
        self, function: str, work: Workload, *arguments: object, processes: int = 1, data: str = "data"
    ) -> dict[str, float]:
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            case = json.dumps([function, asdict(work), str(self.folder / data), scratch, arguments])
            if self.quick and processes == 1:  # Importing torch anew would take most of the time.
                with redirect_stdout(sys.stderr):
                    measure(case)
            else:
                run_python(*command(case, processes=processes, program=("-m", "benchmarks.case"))[1:])
            return json.loads(Path(scratch, "measured.json").read_text())


def run_python(*arguments: object) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{done.stderr}")
    return done.stdout


def speed_row(work: str, ours: float, peer: str, theirs: float) -> Row:
    return (
        work,
        f"{ours * 1000:,.1f} ms",
        peer,
        f"{theirs * 1000:,.1f} ms",
        f"{theirs / ours:.2f} times as fast",
    )


def amount_row(work: str, ours: float, peer: str, theirs: float, unit: str = "MB") -> Row:
    return work, f"{ours:.4g} {unit}", peer, f"{theirs:.4g} {unit}", f"{ours / theirs:.3g} times as much"


def driver_share_row(work: str, measured: dict[str, float]) -> Row:
    return work, "", "the step", "", f"{measured['driver_share']:.2%} of it"


def check(bench: Bench) -> Iterator[Row]:
    for model in MODELS:
        error = max(bench.case("ours.same_computation", bench.work(model)).values())
        yield (
            f"Loss and gradient norm, {model}",
            "",
            "eager loop",
            "",
            f"within {error:.0e}, same greedy captions",
        )


def scst(bench: Bench) -> Iterator[Row]:
    for model in MODELS:
        ours, classic = (
            bench.case(side, bench.work(model))["seconds"] for side in ("ours.scst", "peers.classic_scst")
        )
        yield speed_row(f"SCST step, {model}", ours, "classic SCST", classic)


def xe(bench: Bench) -> Iterator[Row]:
    for model in MODELS:
        work, title = bench.work(model), f"Cross-entropy step, {model}"
        ours, eager = bench.case("ours.through_driver", work), bench.case("peers.eager", work)
        yield speed_row(title, ours["seconds"], "eager loop", eager["seconds"])
        yield speed_row(title, ours["seconds"], "Lightning", bench.case("peers.lightning", work)["seconds"])
        yield speed_row(
            title,
            ours["seconds"],
            "eager, fused and channels-last",
            bench.case("peers.eager", work, True)["seconds"],
        )
        yield amount_row(f"Peak memory, {model}", ours["memory"], "eager loop", eager["memory"])
        yield driver_share_row(f"Driver, logs and fingerprints, {model}", ours)
        if work.backbone:
            lean = bench.case("ours.through_driver", work, "Stage.recompute=['backbone.net.layer?.*']")
            yield amount_row("Peak memory with recomputation", lean["memory"], "without", ours["memory"])
            yield speed_row("Step with recomputation", lean["seconds"], "without", ours["seconds"])
        else:
            unchecked = bench.case("ours.through_driver", work, "Experiment.state_checksums=False")
            yield driver_share_row(f"The same without `state_checksums`, {model}", unchecked)


def grpo(bench: Bench) -> Iterator[Row]:
    work = bench.work("features")
    for tokens, with_cache in ((6, True),) if bench.quick else ((24, True), (128, False)):
        theirs = bench.case("grpo.with_trl", work, bench.quick, tokens)
        for cached in (False, True) if with_cache else (False,):
            ours = bench.case("grpo.with_purestep", work, bench.quick, tokens, cached)
            title = f"{tokens} tokens, {'with cached features' if cached else 'from pixels'}"
            lengths = f"{ours['tokens']:.1f} tokens a sample against {theirs['tokens']:.1f}"
            step = f"GRPO step, SmolVLM, {title} ({lengths})"
            yield speed_row(step, ours["seconds"], "TRL", theirs["seconds"])
            yield amount_row(f"Peak memory, GRPO, {title}", ours["memory"], "TRL", theirs["memory"])
    yield amount_row("A checkpoint of that run", ours["checkpoint"], "its frozen weights", ours["frozen"])


def dpo(bench: Bench) -> Iterator[Row]:
    work = bench.work("features")
    theirs, ours = (bench.case(f"dpo.{side}", work, bench.quick) for side in ("with_trl", "with_purestep"))
    step = f"DPO step, SmolVLM, from pixels ({theirs['tokens']:.0f} tokens an answer)"
    yield speed_row(step, ours["seconds"], "TRL", theirs["seconds"])
    yield amount_row("Peak memory, DPO", ours["memory"], "TRL", theirs["memory"])


def sft(bench: Bench) -> Iterator[Row]:
    work = bench.work("features")
    theirs = bench.case("sft.with_trl", work, bench.quick)
    for cached, title in ((True, "with cached features"), (False, "from pixels")):
        ours = bench.case("sft.with_purestep", work, bench.quick, cached)
        step = f"Cross-entropy step, SmolVLM, {title} ({theirs['tokens']:.0f} tokens a conversation)"
        yield speed_row(step, ours["seconds"], "TRL", theirs["seconds"])
        yield amount_row(f"Peak memory, cross-entropy, {title}", ours["memory"], "TRL", theirs["memory"])


def fit(bench: Bench) -> Iterator[Row]:
    def measure_sides(model: str, steps: int) -> list[dict[str, float]]:
        """Returns the medians of `fit` and of the plain loop, which take turns."""
        results: dict[str, list[dict[str, float]]] = {"fit": [], "plain": []}
        for side in [*results] * (1 if bench.quick else 5):
            with tempfile.TemporaryDirectory(dir=bench.folder) as scratch:
                started = time.time()
                measured = json.loads(run_python("-m", "benchmarks.fitting", side, model, steps, scratch))
            results[side].append(
                {x: value - started if steps == 2 else value for x, value in measured.items()}
            )
        return [{x: statistics.median(run[x] for run in runs) for x in runs[0]} for runs in results.values()]

    models = {"mlp": ("an MLP of 0.1M parameters", 5000), "transformer": ("a transformer of 10M", 80)}
    if bench.quick:
        models = {}
    for model, (title, steps) in models.items():
        ours, plain = measure_sides(model, steps)
        for name, work in (
            ("median", f"A step of `fit`, {title}"),
            ("mean", "The mean, with logs and checkpoints"),
        ):
            yield amount_row(work, ours[name] * 1000, "a plain loop", plain[name] * 1000, "ms")
    ours_first, plain_first = measure_sides("mlp", 2)
    for name in ("first", "second"):
        times = ours_first[name], plain_first[name]
        yield (
            f"Time to the {name} step's end",
            f"{times[0]:.1f} s",
            "a plain loop",
            f"{times[1]:.1f} s",
            f"{times[0] - times[1]:.1f} s more",
        )


def compiled(bench: Bench) -> Iterator[Row]:
    for model in MODELS:
        work, title = bench.work(model), f"Cross-entropy step, {model}"
        ours, peer = bench.case("ours.through_driver", work), bench.case("peers.eager", work, True, True)
        yield speed_row(title, ours["seconds"], "eager, fused, channels-last and compiled", peer["seconds"])
        with_compile = bench.case("ours.through_driver", work, "Stage.compile=True")
        yield speed_row(
            f"{title}, `Stage.compile`", with_compile["seconds"], "purestep without", ours["seconds"]
        )


def processes(bench: Bench) -> Iterator[Row]:
    for model in MODELS:
        work = bench.work(model)
        work = replace(work, images=2 * work.images, steps=max(2, work.steps // 2))
        two, single = (
            bench.case("ours.through_driver", work, "SHARDS=2", "THREADS=1", processes=n) for n in (2, 1)
        )
        yield speed_row(
            f"2 processes of 1 thread, {model}", two["seconds"], "1 process of 1 thread", single["seconds"]
        )


def sharding(bench: Bench) -> Iterator[Row]:
    work, count = bench.work("features"), 2 if bench.quick else 4
    run_python(
        "-c",
        "import pathlib, sys; from benchmarks.sharding import write_model_and_data as write; "
        f"write(pathlib.Path(sys.argv[1]), {bench.quick})",
        bench.folder / "llama",
    )
    peaks = {}
    for fsdp in (True, False):
        with tempfile.TemporaryDirectory(dir=bench.folder) as run:
            started, resumed = (
                bench.case("sharding.peak_memory", work, fsdp, f"{run}/run", processes=count, data="llama")
                for _ in range(2)
            )
        peaks[fsdp] = {name: max(started[name], resumed[name]) for name in started} | {
            "digest": resumed["digest"]
        }
    ours, replicated = peaks[True], peaks[False]
    if ours["digest"] != replicated["digest"]:
        sys.exit("The sharded run has other bits than the replicated one.")
    title = f"Peak memory with `fsdp`, the largest of {count} processes"
    yield amount_row(title, ours["largest"], "replicated, the largest", replicated["largest"])
    yield amount_row(title, ours["largest"], "replicated, the smallest", replicated["smallest"])
    totals = [side["largest"] + side["imports"] for side in (ours, replicated)]
    yield amount_row("The same with the imports", totals[0], "replicated, the largest", totals[1])
    for fsdp, kind, peer in ((True, "sharded", "FSDP2"), (False, "replicated", "DDP")):
        seconds = bench.case("sharding.step_times", work, fsdp, bench.quick, processes=2)
        yield speed_row(
            f"A {kind} step on 2 processes", seconds["ours"], f"a plain {peer} loop", seconds["plain"]
        )


def resume(bench: Bench) -> Iterator[Row]:
    models = ["features"] if bench.quick else MODELS
    for model in models:
        times = [bench.case("parts.resume_checks", bench.work(model)) for _ in range(1 if bench.quick else 3)]
        checks, trial, step = (1000 * statistics.median(x[name] for x in times) for name in times[0])
        yield amount_row(f"A resume's checks, {model}", checks, "a step", step, "ms")
        yield amount_row(f"The trial that ends a launch, {model}", trial, "a step", step, "ms")


def parts(bench: Bench) -> Iterator[Row]:
    work = bench.work("features")
    reward, saving, resuming = (
        bench.case(f"parts.{name}", work) for name in ("reward", "saving", "resuming")
    )
    yield speed_row(
        "CIDEr-D reward, 50 images by 5 samples",
        reward["ours"],
        "Python dictionaries",
        reward["dictionaries"],
    )
    for name, title in {
        "call": "Loop blocked by saving 400 MB",
        "threads_1": "That and the writer's drag, with a core to spare",
        "threads_2": "That and the writer's drag, with none to spare",
    }.items():
        yield amount_row(title, saving[name] * 1000, "`torch.save`", saving["torch_save"] * 1000, "ms")
    yield amount_row("Resuming at step 1,000,000", resuming["far"], "at step 10", resuming["near"], "s")
    yield (
        "`--help`",
        f"{median_seconds(lambda: run_python('-m', 'purestep.main', '--help'), 5) * 1000:.0f} ms",
        "",
        "",
        "",
    )


def score(bench: Bench) -> Iterator[Row]:
    if not shutil.which("java"):
        yield "`score`", "", "pycocoevalcap", "needs Java", ""
        return
    rows = [
        {"image_id": i, "caption": text}
        for i, group in enumerate(make_captions(50 if bench.quick else 5000))
        for text in group
    ]
    if bench.coco_captions:
        rows = json.loads(bench.coco_captions.read_text())["annotations"]
    predictions = {row["image_id"]: row for row in rows}  # Each image's last caption, against its others.
    files = bench.folder / "predictions.json", bench.folder / "references.json"
    files[0].write_text(json.dumps(list(predictions.values())))
    files[1].write_text(
        json.dumps({"annotations": [row for row in rows if predictions[row["image_id"]] is not row]})
    )
    commands = (
        ("-m", "purestep.main", "score", *files, "--json"),
        ("-m", "benchmarks.pycocoevalcap_score", *files),
    )
    our_scores, theirs = (json.loads(run_python(*command))["scores"] for command in commands)
    gap = max(abs(our_scores[name] - theirs[name]) for name in theirs)
    ours, peer = (
        median_seconds(lambda line=line: run_python(*line), 1 if bench.quick else 3, 0) for line in commands
    )
    yield speed_row(
        f"`score`, {len(predictions):,} images (scores within {gap:.0e})", ours, "pycocoevalcap", peer
    )


def scale(bench: Bench) -> Iterator[Row]:
    sizes, steps, measured = (
        (100, 1000) if bench.quick else (11_800, 118_000),
        20 if bench.quick else 2000,
        [],
    )
    for size in sizes:
        write_data(bench.folder / str(size), size, side=24)
        measured.append(bench.case("parts.large_data", bench.work("features"), steps, data=str(size)))
    (small, large), title, peer = measured, f"{sizes[1]:,} images", f"{sizes[0]:,} images"
    yield amount_row(f"First start-up, {title}", large["start_up"], peer, small["start_up"], "s")
    yield amount_row(f"Peak memory, {title}", large["peak"], peer, small["peak"])
    yield amount_row(f"A worker's own memory, {title}", large["worker"], peer, small["worker"])
    yield amount_row(
        f"Memory near step {steps}, {title}", large["late"], f"at step {steps // 5}", large["early"]
    )


def containers(bench: Bench) -> Iterator[Row]:
    seconds = bench.case("containers.batches", bench.work("features"), 20 if bench.quick else 1000)
    files = seconds.pop("files")
    for name, container in sorted(seconds.items()):
        rates = f"{1 / container:.1f} batches/s", "from files", f"{1 / files:.1f} batches/s"
        yield f"Batches of {BATCH_SIZE} images, {name}", *rates, f"{files / container:.2f} times as fast"


def rows(bench: Bench) -> Iterator[Row]:
    few, many = (20, 200) if bench.quick else (100_000, 1_000_000)
    for name in [name for name in WRITERS if name != "files"]:
        (small, _), (heavy, _), (first, second) = (
            _starts(bench, name, *size) for size in ((few, 400), (few, 10_000), (many, 400))
        )
        title, peer = f"{many:,} rows, {name}", f"{few:,} rows"
        yield amount_row(f"First start, {title}", first["seconds"], peer, small["seconds"], "s")
        yield amount_row(f"Second start, {title}", second["seconds"], "the first", first["seconds"], "s")
        yield amount_row(f"Peak memory, first start, {title}", first["peak"], peer, small["peak"])
        yield amount_row(f"Peak memory, second start, {title}", second["peak"], "the first", first["peak"])
        yield amount_row(f"Peak memory, {peer} of 10 kB, {name}", heavy["peak"], "of 0.4 kB", small["peak"])


def _starts(bench: Bench, container: str, count: int, image_bytes: int) -> list[dict[str, float]]:
    """Measures the first start and the second, each in its own process."""
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        data = WRITERS[container](Path(folder), generate_samples(count, image_bytes), 10_000)
        return [
            bench.case("containers.start", bench.work("features"), count, data=str(data)) for _ in range(2)
        ]


SECTIONS = {
    section.__name__: section
    for section in (
        check,
        scst,
        xe,
        grpo,
        dpo,
        sft,
        fit,
        compiled,
        processes,
        sharding,
        parts,
        resume,
        score,
        scale,
        containers,
        rows,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", action="append", choices=SECTIONS)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument(
        "--coco_captions", type=Path, help="real captions for `score`, instead of generated ones"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"PURESTEP_CACHE": f"{folder}/cache", "CUDA_VISIBLE_DEVICES": ""}
        bench = Bench(Path(folder), arguments.quick, arguments.coco_captions)
        write_data(bench.folder / "data", 100 if bench.quick else 3000, bench.work("features").vocabulary)
        print("| Work | purestep | Against | Its figure | Ratio |\n|---|---|---|---|---|")
        for name in arguments.only or [
            name for name in SECTIONS if name != ("compiled" if bench.quick else "rows")
        ]:
            for row in SECTIONS[name](bench):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
