"""Takes a shrunken experiment through every command."""

import shutil
from pathlib import Path

from purestep.core.graphs.capture import record_host_waits
from purestep.driver.job import build_job
from purestep.driver.run import open_run
from purestep.driver.stage_state import build_first_state
from purestep.runtime.process_group import single_process_group
from scripts.gpu_checks import Checks
from tests import shrunken
from tests.commands import bind
from tests.support import assert_same_run, cli, refused

GRAPHS = bind("Stage.cuda_graphs=True")


def check_experiment(name: str, folder: Path) -> Checks:
    flags, straight = [*shrunken.arguments(name, folder), "--device=cuda"], folder / "straight"

    def resume() -> None:
        cli(*flags, f"--workdir={folder / 'stopped'}", "--stop_after=2")
        shutil.copytree(folder / "stopped", folder / "resumed")
        cli(*flags, f"--workdir={folder / 'resumed'}", *bind("WORKERS=2"))
        assert_same_run(folder / "resumed", straight)

    def resume_with_graphs() -> None:
        """Switches graphs on in the middle of a stage, so they meet saves, evaluations and a new stage."""
        ran = cli(*flags, f"--workdir={folder / 'stopped'}", *GRAPHS, *bind("CHECKPOINT_EVERY=2"))
        assert "without CUDA graphs" not in ran.err, ran.err
        assert_same_run(folder / "stopped", straight)

    yield "trains", lambda: cli(*flags, f"--workdir={straight}")
    yield "resumes with the same bits", resume
    yield "replays with the same bits", lambda: cli("replay", straight, "--all", "--device=cuda")
    yield "has the same bits with graphs", resume_with_graphs
    yield "evaluates, exports and predicts", lambda: use_trained_run(straight)
    if name not in shrunken.PRETRAINED:  # transformers' own forward pass reads its inputs on the host.
        yield "has no host wait in a step", lambda: assert_no_host_wait(straight)


def use_trained_run(run: Path) -> None:
    """Scores the run again, exports it, and predicts with the export. Its data lies beside it."""
    assert not cli("evaluate", run, "--device=cuda", "--json").json["changes"]
    scratch, task = run.parent / "scratch", open_run(run).stages()[-1].task
    scratch.mkdir()
    cli("export", run, scratch / "export", "--device=cuda")
    inputs = shrunken.new_inputs(task, run.parent, scratch)
    if inputs is None:
        assert "only pretrains" in refused("predict", scratch / "export", scratch, "--device=cuda")
        return
    query = []
    for name, values in task.example_query:
        if isinstance(values, list | tuple):
            query += [f"--{name}={value}" for value in values]
        elif name != "path":
            query.append(f"--{name}={values}")
    assert cli("predict", scratch / "export", inputs, *query, "--device=cuda", "--json").json


def assert_no_host_wait(path: Path) -> None:
    run = open_run(path, group=single_process_group("cuda"))
    for stage in run.stages():
        if getattr(stage.task, "rewards", ()):  # Those are Python functions.
            continue
        job = build_job(run, stage)
        state, (first, *batches) = build_first_state(run, job, as_template=True), job.batches(range(1, 7))
        # Libraries may wait while they set themselves up.
        state, _ = job.take_step(state, first, donate=True)
        with record_host_waits() as waits:
            for batch in batches:
                state, _ = job.take_step(state, batch, donate=True)
        assert not waits, f"Stage {stage.name} waits at {sorted(set(waits))}."
