"""Takes every experiment through every command on the stand-in."""

import pytest

from scripts.gpu_checks.experiments import use_trained_run
from tests import shrunken
from tests.commands import bind, results
from tests.support import cli

# Past the first step, which has the checks. The second stage of two is reached only by the resume.
_SHORTER = bind("STEPS=2", "EVAL_EVERY=2", "Stage.eval_batch_size=8")


def list_cases():
    """Yields each experiment in both precisions. Most in fp32 are long, since bf16 is the stricter case."""
    for name in shrunken.EXPERIMENTS:
        yield name, "bf16"
        yield pytest.param(name, "fp32", marks=() if name in ("scst", "vlm_photos") else pytest.mark.long)


@pytest.mark.parametrize(("name", "precision"), list(list_cases()))
def test_it_trains_resumes_evaluates_exports_and_predicts(name, precision, tmp_path, gpu):
    """A resume also computes its latest step again."""
    run, is_pretrained = tmp_path / "run", name in shrunken.PRETRAINED
    flags = [*shrunken.arguments(name, tmp_path), *_SHORTER, *bind(f"Stage.precision='{precision}'")]
    if is_pretrained and name not in ("vlm", "chat_7b"):  # The latter trains all weights, in float32.
        flags += bind(f"Pretrained.dtype='{precision}'")
    cli(*flags, f"--workdir={run}", "--stop_after=1")
    cli(f"--workdir={run}")
    assert all(stage["finished"] and "exact_until" not in stage for stage in results(run).values())
    latest_step = gpu.steps[-1]
    assert latest_step.operators > 100
    assert is_pretrained or not latest_step.waits
    use_trained_run(run)
