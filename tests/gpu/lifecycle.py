"""Takes an experiment through every command on the stand-in."""

from scripts.gpu_checks.experiments import use_trained_run
from tests import shrunken
from tests.commands import bind, results
from tests.support import cli

# Past the first step, which has the checks. The second stage of two is reached only by the resume.
_SHORTER = bind("STEPS=2", "EVAL_EVERY=2", "Stage.eval_batch_size=8")


def check_lifecycle(name, precision, folder, gpu):
    """Trains, resumes, evaluates, exports and predicts. A resume computes its latest step again."""
    run, is_pretrained = folder / "run", name in shrunken.PRETRAINED
    flags = [*shrunken.arguments(name, folder), *_SHORTER, *bind(f"Stage.precision='{precision}'")]
    if is_pretrained and name != "vlm":
        flags += bind(f"Pretrained.dtype='{precision}'")
    cli(*flags, f"--workdir={run}", "--stop_after=1")
    cli(f"--workdir={run}")
    assert all(stage["finished"] and "exact_until" not in stage for stage in results(run).values())
    latest_step = gpu.steps[-1]
    assert latest_step.operators > 100
    assert is_pretrained or not latest_step.waits
    use_trained_run(run)
