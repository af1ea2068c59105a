"""A model with its trained weights on the device, which predicts for new inputs."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import optree
import torch
from torch import Tensor, nn

from purestep.config.idle_bindings import find_idle_bindings
from purestep.core.fsdp.pieces import is_split
from purestep.core.fsdp.sharded_model import ShardedModel, find_sharded_model
from purestep.core.lazy_tensors import is_lazy, materialize
from purestep.core.memory import explain_lack_of_memory, replace_memory_
from purestep.core.state import TrainState
from purestep.core.trees import Tree, map_tensors
from purestep.core.weight_places import get_weights
from purestep.driver.run import FEWER_WEIGHTS, Run
from purestep.stage import Stage
from purestep.store.checkpoints import last_trained_stage
from purestep.store.run_folder import without_private_keys
from purestep.store.state_templates import require_fit
from purestep.task import Evaluation, Query, Record
from purestep.task_setup import Setup
from purestep.utils.errors import UserError, list_some, require

log = logging.getLogger("purestep")


class Predictions(list[Record]):
    """The list of records that `predict` returns.

    Attributes:
        skipped: the cause for each input that couldn't be read, by the input's name.
        idle_bindings: the names of the bindings that had no effect.
    """

    def __init__(
        self,
        records: Iterable[Record] = (),
        skipped: Mapping[str, str] = {},
        idle_bindings: Iterable[str] = (),
    ) -> None:
        super().__init__(records)
        self.skipped = dict(skipped)
        self.idle_bindings = list(idle_bindings)


class TrainedModel(NamedTuple):
    """A checkpoint or an export that is ready to be used.

    Attributes:
        run: the run, or what an export has kept of it.
        stage: the stage that has trained the weights.
        model: that stage's module.
        state: the state, whose weights are the module's own tensors, unless they are split or lazy.
    """

    run: Run
    stage: Stage
    model: nn.Module
    state: TrainState

    def predict(
        self, query: Query, names: Mapping[str, str] = {}, unreadable: Mapping[str, str] = {}
    ) -> Predictions:
        """Returns the records for a query. It skips the files that can't be used, and raises if none can.

        Args:
            query: the files and the texts.
            names: what to show in place of some paths, such as those of temporary files.
            unreadable: the cause for each input that is lost already, by its name.
        """
        skipped = dict(unreadable)
        # The features of passing inputs aren't worth keeping in the cache.
        with tempfile.TemporaryDirectory() as cache_dir:
            run = replace(self.run, cache_dir=Path(cache_dir))
            prediction = None
            if query.paths or not unreadable:
                prediction, causes = self._prepare_usable_inputs(run.setup(self.stage), query)
                for path, cause in causes.items():
                    name = names.get(path, path)
                    skipped[name] = cause.replace(path, name)
            if prediction is None:
                messages = list(dict.fromkeys(skipped.values()))
                if len(messages) == 1:
                    raise UserError(messages[0])
                raise UserError(f"No input can be used:{list_some(messages)}")
            records = without_private_keys(run.evaluate(self.stage, prediction, self.state).records)
        for name, cause in skipped.items():
            log.warning(f"Skipped: {cause}" if name in cause else f"Skipped {name}: {cause}")
        for record in records:
            for key, value in record.items():
                if isinstance(value, str) and value in names:
                    record[key] = names[value]
        return Predictions(records, skipped, self.warn_of_idle_bindings(is_prediction=True))

    def warn_of_idle_bindings(self, is_prediction: bool) -> list[str]:
        """Warns of each binding from the command line that has no effect, and returns their names.

        Args:
            is_prediction: whether the model predicts for new inputs. Otherwise it is evaluated on a split.
        """
        names = find_idle_bindings(self.run.config, self.stage, is_prediction=is_prediction)
        if self.run.group.is_rank_0:
            use = "a prediction" if is_prediction else "an evaluation"
            for name in names:
                log.warning(f"--gin_bindings: {name} has no effect on {use} with stage {self.stage.name}.")
        return names

    def _prepare_usable_inputs(self, setup: Setup, query: Query) -> tuple[Evaluation | None, dict[str, str]]:
        """Returns the task's prediction for the usable inputs, if any, and the cause for each other one."""
        task = self.stage.task
        if query.paths and not query.root:
            query = query._replace(root=query.paths[0].parent)

        def prepare(paths: Sequence[Path]) -> Evaluation:
            return task.prediction(setup, self.model, query._replace(paths=paths))

        if not query.paths:
            require(
                task.predicts_for_text_alone, "Give predict the path of an image or a folder, or a PIL image."
            )
            return prepare([]), {}
        paths, causes = task.readable_inputs(setup, query.paths)
        if not paths:
            return None, causes
        try:
            return prepare(paths), causes
        except UserError:
            if len(paths) == 1:
                raise
        # Only the task knows what else it needs of a file, so it is asked about each alone.
        for path in paths:
            try:
                prepare([path])
            except UserError as error:
                causes[str(path)] = str(error)
        usable_paths = [path for path in paths if str(path) not in causes]
        if not usable_paths:
            return None, causes
        return prepare(usable_paths), causes


def load_checkpoint(run: Run, stage_name: str | None, step: int | None) -> TrainedModel:
    """Builds a stage's model with the weights of a checkpoint, or with their average if the stage keeps one.

    Args:
        run: the opened run.
        stage_name: the stage, or None for the last that has trained.
        step: the checkpoint's step, or None for the best.
    """
    checkpoints = last_trained_stage(run.folder, stage_name)
    if step is None:
        step = checkpoints.best_step()
    stage = run.experiment.stage(checkpoints.stage)
    state = replace(checkpoints, readers=run.readers(stage)).read_model_state(step).replace(controls=None)
    return build_trained_model(run, stage, lambda setup, model: state, origin=str(checkpoints.path(step)))


def build_trained_model(
    run: Run, stage: Stage, read_state: Callable[[Setup, nn.Module], TrainState], origin: str
) -> TrainedModel:
    """Builds a stage's model, and moves stored weights into it.

    Args:
        run: the opened run or export.
        stage: the stage whose model to build.
        read_state: returns the stored state on the CPU, once the model is built.
        origin: where that state lies, for the message if it doesn't fit the model.
    """
    run = replace(run, new_weights=False)
    with run.assets.require_stored():
        model = run.build_model(stage)
    stored = read_state(run.setup(stage), model)
    tensors = get_weights(model)
    require_fit(tensors, stored.weights(), origin)
    sharded = find_sharded_model(model)
    if sharded:
        with explain_lack_of_memory(f"the weights of stage {stage.name}", "Start more processes."):
            state = _move_to_device(_split_weights_in(stored, sharded), run.group.device)
        sharded.release_first_weights()
        return TrainedModel(run, stage, model, state.replace(step=stored.step, rng=stored.rng))
    if any(map(is_lazy, tensors.values())):  # The task has left its weights in their files, for an export.
        return TrainedModel(run, stage, model, stored)

    without_weights = stored.replace(params={}, buffers={}, frozen={})
    with explain_lack_of_memory(f"the weights of stage {stage.name}", FEWER_WEIGHTS):
        state = _move_to_device(without_weights, run.group.device)
        # Each weight takes the place of the model's own at once, so that the device never holds both sets.
        for name, weight in stored.weights().items():
            replace_memory_(tensors[name], weight.detach())
    state = state.replace(
        step=stored.step,  # This and the key stay on the CPU.
        rng=stored.rng,
        params={name: tensors[name].detach() for name in stored.params},
        buffers={name: tensors[name].detach() for name in stored.buffers},
        frozen={name: tensors[name].detach() for name in stored.frozen},
    )
    return TrainedModel(run, stage, model, state)


def _split_weights_in(state: TrainState, sharded: ShardedModel) -> TrainState:
    """Returns the state with every set of the model's weights split, such as a reference's in its extras."""

    def holds_weights(node: Tree) -> bool:
        return isinstance(node, dict) and not sharded.names.isdisjoint(node)

    def split(node: Tree) -> Tree:
        return node | sharded.split_weights(node) if holds_weights(node) else node

    return optree.tree_map(split, state, is_leaf=holds_weights)  # type: ignore[arg-type,return-value]


def _move_to_device(state: TrainState, device: torch.device) -> TrainState:
    def move(leaf: Tensor) -> Tensor:
        return leaf if is_split(leaf) else materialize(leaf).to(device, copy=True)

    return map_tensors(move, state)
