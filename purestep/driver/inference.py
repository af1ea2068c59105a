"""Uses a run's checkpoint to score a split, or to predict for new inputs."""

import tempfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from purestep.core.errors import UserError
from purestep.core.scaler import LossScaler
from purestep.core.state import TrainState
from purestep.driver.checkpoints import last_trained_stage
from purestep.driver.evaluation import evaluate
from purestep.driver.run import Run, require_fit, weights_in
from purestep.tasks.interface import Record, Scores, Stage


@dataclass(frozen=True)
class Scored:
    stage: str
    step: int
    split: str
    examples: int
    scores: Scores
    predictions: str


def score_checkpoint(
    run: Run,
    stage_name: str | None,
    step: int | None,
    split: str | None,
    out: Path | None,
    variant: str | None,
) -> Scored:
    """By default: the last stage's best checkpoint, on the test split or, without one, on val.

    A `variant` stands for other data or settings than the run's, whose predictions get a file of their own.
    """
    stage, model, state = _load(run, stage_name, step)
    for name in [split] if split else ["test", "val"]:
        if evaluation := stage.task.evaluation(run.setup(stage), model, name):
            evaluated = evaluate(run, stage, evaluation, state)
            label = f"{name}_{zlib.crc32(ascii(variant).encode()):08x}" if variant else name
            file = out or run.folder.predictions_file(stage.name, int(state.step), label)
            if run.group.is_lead:
                run.folder.write_predictions(file, evaluated.records)
            return Scored(stage.name, int(state.step), name, evaluation.size, evaluated.scores, str(file))
    raise UserError(
        f"The {split or 'val'} split of {run.info.data or 'the built-in data'} is empty. Try another --split."
    )


def predict(run: Run, stage_name: str | None, step: int | None, inputs: Sequence[Path]) -> list[Record]:
    with tempfile.TemporaryDirectory() as cache_dir:  # Features of passing inputs aren't worth keeping.
        run = replace(run, cache_dir=Path(cache_dir))
        stage, model, state = _load(run, stage_name, step)
        return evaluate(run, stage, stage.task.prediction(run.setup(stage), model, inputs), state).records


def _load(run: Run, stage_name: str | None, step: int | None) -> tuple[Stage, nn.Module, TrainState]:
    checkpoints = last_trained_stage(run.folder, stage_name)
    step = checkpoints.best_step() if step is None else step
    leaves, _ = checkpoints.read(step)
    stage = run.experiment.stage(checkpoints.stage)
    model = run.model(stage)
    require_fit(
        dict([*model.named_parameters(), *model.named_buffers()]),
        weights_in(leaves),
        str(checkpoints.path(step)),
    )
    needed = {
        name: leaf.to(run.group.device, copy=True)
        for name, leaf in leaves.items()
        if not name.startswith("opt_state")
    }
    fields: dict[str, Any] = {"params": {}, "buffers": {}, "frozen": {}, "opt_state": ()} | _nested(needed)
    state = TrainState(**fields)
    return (
        stage,
        model,
        state.replace(step=leaves["step"], rng=leaves["rng"], scaler=LossScaler(**fields["scaler"])),
    )


def _nested(leaves: Mapping[str, Tensor]) -> dict[str, Any]:
    """Leaves named `a/b` as dictionaries in dictionaries."""
    tree: dict[str, Any] = {}
    for name, leaf in leaves.items():
        *parents, last = name.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = leaf
    return tree
