"""The two sides of `check_release`: the release records each case, and the working tree verifies it.

Both run this file, so it uses only purestep's public names, apart from the release's own test helpers.
"""

import io
import json
import re
import runpy
import shutil
import sys
import tempfile
import traceback
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch

import purestep
from purestep.main import main

# Settings that no shrunken experiment has: the experiment, and further bindings.
VARIANTS = {
    "scst_fp16": ("scst", ["Stage.precision='fp16'", "Stage.average=@Ema()"]),
    "virtex_3_shards": ("virtex", ["SHARDS=3", "BATCH_SIZE=6", "Stage.precision='bf16'"]),
    "vlbert_1_shard": ("vlbert", ["SHARDS=1", "Stage.layer_statistics=True"]),
    "dinov2_trained": ("scst_photos", ["Vision.cache_features=False", "Vision.image_size=24"]),
    "spatialsense_with_gains": ("spatial_spatialsense", ["VlBert.visual_gain=1.0"]),
    "idle_adapters": ("clip_lite_coco", ["Stage.adapters=@Adapters()", "Adapters.after=['critics.cross.*']"]),
}
# The release gave these a wrong result. Its runs go on, but a new one is refused with this message.
REFUSED = {"spatial_spatialsense": "ignores the images", "idle_adapters": "would never run"}
# On CUDA the release didn't repeat its own bits for the first two, and refused the third.
NOT_ON_CUDA = ("wgan", "wgan_images", "dinov2_trained", "examples")


def cli(*arguments: object) -> Any:
    """The command's JSON."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main([*map(str, arguments), "--json"])
    assert status == 0, f"{arguments} exited with {status}:\n{out.getvalue()}{err.getvalue()}"
    return json.loads(out.getvalue())


def outcome(run: Path) -> dict[str, Any]:
    """Each stage's digest and scores, and each step's fingerprint."""
    return {name: (run / name).read_text() for name in ("result.json", "fingerprints.jsonl")}


def predictions(model: Path, inputs: str, query: dict[str, Any]) -> Any:
    if "count" not in query:
        return json.loads(json.dumps(purestep.load(model).predict(inputs, **query)))
    with tempfile.TemporaryDirectory() as folder:  # A GAN draws its predictions.
        purestep.load(model).predict(folder, **query)
        return [file.read_bytes().hex() for file in sorted(Path(folder).iterdir())]


def record(name: str, folder: Path) -> None:
    from purestep.driver.run import open_run
    from tests import shrunken

    experiment, bindings = VARIANTS.get(name, (name, []))
    with redirect_stderr(io.StringIO()):
        flags = [*shrunken.arguments(experiment, folder), *(f"--gin_bindings={each}" for each in bindings)]
    cli(*flags, f"--workdir={folder / 'finished'}", "--stop_after=2")
    shutil.copytree(folder / "finished", folder / "stopped")
    cli(f"--workdir={folder / 'finished'}")
    cli("export", folder / "finished", folder / "export")
    task = open_run(folder / "finished").stages()[-1].task
    case = {"flags": flags}
    if inputs := shrunken.new_inputs(task, folder, folder):
        query = {key: value for key, value in task.example_query if key != "path"}
        case |= {"inputs": str(inputs), "query": query}
        case["predictions"] = predictions(folder / "export", str(inputs), query)
    (folder / "case.json").write_text(json.dumps(case))


def verify(folder: Path, release: Path, scratch: Path) -> None:
    case, expected = json.loads((folder / "case.json").read_text()), outcome(folder / "finished")

    # The command that started the run resumes it, though it now finds today's gin files.
    shutil.copytree(folder / "stopped", scratch / "resumed")
    cli(*case["flags"], f"--workdir={scratch / 'resumed'}")
    assert outcome(scratch / "resumed") == expected, "The resumed run ends on other bits."

    assert cli("replay", folder / "finished", "--all")["identical"]
    if "inputs" in case:
        predicted = predictions(folder / "export", case["inputs"], case["query"])
        assert predicted == case["predictions"], "The export predicts something else."

    if torch.cuda.is_available():  # A new run would get the defaults in gin/gpu.gin.
        return
    if message := REFUSED.get(folder.name):
        with chdir(release), redirect_stderr(err := io.StringIO()):
            status = main([*case["flags"], f"--workdir={scratch / 'new'}"])
        assert status == 2 and message in err.getvalue(), f"A new run isn't refused:\n{err.getvalue()}"
        return
    with chdir(release):
        cli(*case["flags"], f"--workdir={scratch / 'new'}")
    # Its fingerprints have one entry more.
    new = {name: re.sub(r'"state":"\w{8}",', "", text) for name, text in outcome(scratch / "new").items()}
    assert new == expected, "A new run of the release's gin files ends on other bits."


def run_examples(examples: Path, scratch: Path) -> str:
    """What they print, and the digest that the example task ends on."""
    import pytest

    sys.path.insert(0, str(examples))
    spirals = f"--gin_file={examples}/spirals.gin", "--gin_bindings=Spirals.mislabelled=123"
    digest = cli(*spirals, f"--workdir={scratch / 'spirals'}")["stages"]["fit"]["state_digest"]
    with redirect_stdout(printed := io.StringIO()):
        for name in ("library_alone.py", "many_seeds.py", "find_mislabelled.py"):
            sys.argv = [name, str(scratch / "spirals")]
            runpy.run_path(str(examples / name), run_name="__main__")
    with redirect_stdout(report := io.StringIO()):
        # The release's pytest settings would put its own purestep on the path.
        status = pytest.main(["-q", "-c", "/dev/null", "-p", "no:cacheprovider", f"{examples}/test_step.py"])
    assert status == 0, report.getvalue()
    return f"{printed.getvalue()}{digest}"


def run_case(side: str, name: str, folder: Path, scratch: Path) -> None:
    own, release = folder / "cases" / name, folder / "release"
    if side == "verify" and name == "examples":
        printed = run_examples(release / "examples", scratch)
        assert printed == json.loads((own / "case.json").read_text()), f"The examples now print:\n{printed}"
    elif side == "verify":
        verify(own, release, scratch)
    elif not (own / "case.json").exists():
        shutil.rmtree(own, ignore_errors=True)
        own.mkdir(parents=True)
        if name == "examples":
            (own / "case.json").write_text(json.dumps(run_examples(release / "examples", scratch)))
        else:
            record(name, own)


def run_cases(side: str, tree: str, folder: str, part: str, parts: str, *only: str) -> int:
    """Goes on after a failure, and returns how many there were."""
    assert Path(purestep.__file__).parent.parent == Path(tree), f"{purestep.__file__} is not in {tree}."
    experiments = sorted(file.stem for file in Path(folder, "release/experiments").glob("*.gin"))
    names, failures = [*experiments, *VARIANTS, "examples"], 0
    if torch.cuda.is_available():
        names = [name for name in names if name not in NOT_ON_CUDA]
    for name in (only or names)[int(part) :: int(parts)]:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                run_case(side, name, Path(folder), Path(scratch))
            except Exception:
                failures += 1
                print(f"FAILED to {side} {name}\n{traceback.format_exc()}", flush=True)
            else:
                if side == "verify":
                    print(f"ok  {name}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(bool(run_cases(*sys.argv[1:])))
