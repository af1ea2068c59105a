"""Opens a run for a replay, and says which of its steps are on record."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from purestep.driver.run import Run, open_run
from purestep.runtime.process_group import alone
from purestep.store.checkpoints import last_trained_stage
from purestep.store.definition import Changes, Definition, compare, list_pairs
from purestep.store.logs import lines_of
from purestep.store.run_folder import FINGERPRINTS, RunFolder
from purestep.tasks.interface import Stage
from purestep.utils.errors import require


def open_for_replay(
    path: str | Path,
    data: Path | None,
    device: str | torch.device | None,
    bindings: Sequence[str] = (),
    trust_code: bool = False,
) -> Run:
    """By default, a run that was trained on the CPU is opened there, since a GPU would give other bits.

    Its steps run without CUDA graphs. So a replay checks the graphs, and hooks on the modules are called.
    """
    if device is None and all(
        each["device"] == "cpu" for each in RunFolder.existing(path).info().environments
    ):
        device = "cpu"
    run = open_run(path, data, alone(device), bindings, trust_code)
    stages = [replace(stage, cuda_graphs=False) for stage in run.experiment.stages]
    return replace(run, experiment=replace(run.experiment, stages=stages))


def changes_since_training(run: Run) -> Changes:
    """Returns how the data, the code and the machine differ from any that the run was trained with."""
    return compare(Definition.read(run.folder), run.define_with(run.sources()))


def list_edits(changes: Changes) -> list[str]:
    """Returns a phrase for each change to the user's code, to a constant or to a default."""
    return [*list_pairs(changes.settings), *changes.edits]


def recorded_stage(run: Run, name: str | None) -> Stage:
    stages = [stage for stage in run.stages() if recorded_steps(run, stage)]
    if name is None:
        require(stages, f"{run.folder.path} has not recorded a step yet.")
        return stages[-1]
    return run.experiment.stage(last_trained_stage(run.folder, name).stage)


def recorded_steps(run: Run, stage: Stage) -> range:
    manifests = run.checkpoints(stage).manifests(warn=True)
    if not manifests:
        return range(0)
    later = lines_of(run.folder.path, FINGERPRINTS, stage.name, manifests[0])
    last = max((line["step"] for line in later), default=manifests[0].step)
    return range(run.info.first_step(stage.name) + 1, last + 1)


def recorded_step(run: Run, stage: Stage, step: int | None) -> int:
    """`step` if it is on record, and by default the last one that is."""
    recorded = recorded_steps(run, stage)
    step = recorded.stop - 1 if step is None else step
    extent = f"steps {recorded.start} to {recorded.stop - 1}" if recorded else "no step"
    require(
        step in recorded, f"Stage {stage.name} has recorded {extent}, so there is no step {step} to replay."
    )
    return step
