"""Opens a stored run for a replay, and says which of its steps are on record."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from purestep.driver.run import Run, open_run
from purestep.runtime.process_group import ProcessGroup
from purestep.stage import Stage
from purestep.store.checkpoints import last_trained_stage
from purestep.store.definition import Changes, Definition, compare_definitions
from purestep.store.logs import lines_of
from purestep.store.run_folder import FINGERPRINTS, RunFolder
from purestep.utils.errors import require


def choose_replay_device(path: str | Path, device: str | torch.device | None) -> Any:
    """Returns the `device` or, without one, the CPU if the run at `path` was trained there.

    A GPU would give other bits. Otherwise it returns None, for the usual choice.
    """
    if device is None:
        environments = RunFolder.open(path).info().environments
        if all(environment["device"] == "cpu" for environment in environments):
            return "cpu"
    return device


def open_for_replay(
    path: str | Path,
    data: Path | None,
    group: ProcessGroup,
    bindings: Sequence[str] = (),
    trust_code: bool = False,
) -> Run:
    """Opens a stored run without CUDA graphs.

    Args:
        path: the run's folder.
        data: where the data lies, if not where the run had it.
        group: the processes that take part, on the device from `choose_replay_device`.
        bindings: gin bindings that override the stored ones.
        trust_code: whether to import modules that the user hasn't trained with or installed.
    """
    return turn_off_cuda_graphs(open_run(path, data, group, bindings, trust_code))


def turn_off_cuda_graphs(run: Run) -> Run:
    """Returns `run` with eager steps. So a replay checks the graphs, and hooks on the modules are called."""
    stages = [replace(stage, cuda_graphs=False) for stage in run.experiment.stages]
    return replace(run, experiment=replace(run.experiment, stages=stages))


def find_changes_since_training(run: Run) -> Changes:
    """Returns how the data, the code and the machine differ from any that `run` was trained with."""
    return compare_definitions(Definition.read(run.folder), run.define_with(run.collect_sources()))


def choose_recorded_stage(run: Run, name: str | None) -> Stage:
    """Returns the stage of `run` with that `name` or, without one, the last that has recorded a step."""
    recorded_stages = [stage for stage in run.stages() if list_recorded_steps(run, stage)]
    if name is None:
        require(recorded_stages, f"{run.folder.path} has not recorded a step yet.")
        return recorded_stages[-1]
    return run.experiment.stage(last_trained_stage(run.folder, name).stage)


def choose_recorded_step(run: Run, stage: Stage, step: int | None) -> int:
    """Returns a step that is on record, or raises a `UserError`.

    Args:
        run: an open run.
        stage: one of its stages.
        step: the step that the user has asked for. By default it is the last that is on record.
    """
    recorded = list_recorded_steps(run, stage)
    if step is None:
        step = recorded.stop - 1
    extent = f"steps {recorded.start} to {recorded.stop - 1}" if recorded else "no step"
    require(
        step in recorded, f"Stage {stage.name} has recorded {extent}, so there is no step {step} to replay."
    )
    return step


def list_recorded_steps(run: Run, stage: Stage) -> range:
    """Returns the steps that `run` has logged for `stage`, also after its latest checkpoint."""
    manifests = run.checkpoints(stage).manifests(warn=True)
    if not manifests:
        return range(0)
    later_lines = lines_of(run.folder.path, FINGERPRINTS, stage.name, manifests[0])
    last_step = max((line["step"] for line in later_lines), default=manifests[0].step)
    return range(run.info.first_step(stage.name) + 1, last_step + 1)
