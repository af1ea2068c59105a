"""Scores a model that has no run folder: an export, or a pretrained model as it is published."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from purestep.config import gin_syntax
from purestep.config.build import build_experiment
from purestep.core.keys import key
from purestep.core.scaler import loss_scaler
from purestep.core.state import TrainState
from purestep.core.weight_places import get_weights
from purestep.driver.leaked_examples import check_evaluation
from purestep.driver.run import Run
from purestep.inference.checkpoint_scores import (
    CheckpointScores,
    choose_evaluation,
    compute_intervals,
    require_safe_to_write,
    write_predictions_to,
)
from purestep.inference.trained_model import TrainedModel
from purestep.runtime import environment
from purestep.runtime.process_group import ProcessGroup
from purestep.store.assets import AssetStore
from purestep.store.definition import define_config
from purestep.store.run_folder import RunFolder, RunInfo
from purestep.utils.errors import require

# Without training data, nothing says how long an answer may have to be.
_UNTUNED_BINDINGS = ("Stage.name='untuned'", "STEPS=1", "Vlm.max_new_tokens=256")
_MOST_THREADS = 8


@contextmanager
def open_untuned(name: str, group: ProcessGroup, bindings: Sequence[str]) -> Iterator[TrainedModel]:
    """Gives a block a pretrained model, as `experiments/chat.gin` would start from it.

    Args:
        name: the model's name on the Hub, or the folder of a model or of a LoRA adapter.
        group: the processes that use the model, and their device.
        bindings: gin bindings that override that file's.
    """
    recipe = gin_syntax.read([gin_syntax.CONFIG_ROOT / "experiments/chat.gin"])
    fixed = [*_UNTUNED_BINDINGS, "WORKERS=0", f"Pretrained.name={name!r}"]
    # They count as a part of the file, so that none is reported as a binding of the user's.
    own_bindings = [x._replace(file=recipe.bindings[-1].file) for x in recipe.with_bindings(fixed).bindings]
    experiment, used = build_experiment(
        gin_syntax.Config(recipe.imports, own_bindings).with_bindings(bindings)
    )
    (stage,) = experiment.stages
    info = RunInfo([stage.name], shards=1, threads=torch.get_num_threads())
    definition = define_config(used, info.shards, info.threads, environment.describe(group.device))
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch))
        run = Run(folder, experiment, info, group, AssetStore(folder.path, group, False), used, definition)
        model = run.build_model(stage)
        weights = {name: tensor.detach() for name, tensor in get_weights(model).items()}
        no_nan = torch.tensor(0, device=group.device)
        state = TrainState(torch.tensor(0), {}, {}, weights, (), loss_scaler(), key(experiment.seed), no_nan)
        yield TrainedModel(run, stage, model, state)


def score_model(
    trained: TrainedModel, data: Path | None, split: str | None, out: Path | None, is_export: bool
) -> CheckpointScores:
    """Scores a split with a model that has no run folder.

    Args:
        trained: an export, or what `open_untuned` gives.
        data: the data's path. It must be given.
        split: "train", "val", "test" or "all". By default it is all of the data.
        out: the file for the predictions. Without it, none are written.
        is_export: whether to leave out of the scores what the model is known to have been trained on.
    """
    require(data, "An export or an untuned model has no data of its own: give --data=PATH.")
    # torch's own choice depends on the number of processes, and the bits would depend on that choice.
    environment.prepare(min(os.cpu_count() or 1, _MOST_THREADS), deterministic=True)
    # Nothing records whether the model's features are still those that the cache holds.
    with tempfile.TemporaryDirectory() as cache_dir:
        shared_cache_dir = Path(trained.run.group.from_rank_0(lambda: cache_dir))
        run = replace(trained.run, info=trained.run.info.with_data(data), cache_dir=shared_cache_dir)
        trained = trained._replace(run=run)
        split, evaluation = choose_evaluation(trained, split or "all")
        mark = None
        if is_export:
            evaluation, mark = check_evaluation(
                run, trained.stage, evaluation, split, is_own_data=False, is_unchanged=False
            )
        if out:
            require_safe_to_write(run, out, None)
        result = run.evaluate(trained.stage, evaluation, trained.state)
    return CheckpointScores(
        stage=trained.stage.name,
        step=int(trained.state.step),
        split=split,
        examples=len(evaluation.scored_examples()),
        scores=result.scores,
        intervals=compute_intervals(evaluation, result.records),
        predictions=run.group.from_rank_0(lambda: write_predictions_to(out, result.records)) if out else None,
        not_held_out=mark,
        idle_bindings=trained.warn_of_idle_bindings(is_prediction=False),
        changes=[],
    )
