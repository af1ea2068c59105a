"""A run's checkpoint as a model that predicts for new inputs."""

import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import nn

from purestep.core.memory import explaining_lack_of_memory, replace_memory_
from purestep.core.state import TrainState, weights_of
from purestep.core.trees import map_tensors
from purestep.driver.run import FEWER_WEIGHTS, Run
from purestep.inference.inputs import Predictions
from purestep.store.checkpoints import last_trained_stage, state_in
from purestep.store.restoring import require_fit
from purestep.store.run_folder import without_private_keys
from purestep.tasks.interface import Evaluation, Query, Setup, Stage
from purestep.utils.errors import UserError, listed, require

log = logging.getLogger("purestep")


class Trained(NamedTuple):
    run: Run
    stage: Stage
    model: nn.Module
    state: TrainState

    def predict(
        self, query: Query, names: Mapping[str, str] = {}, unreadable: Mapping[str, str] = {}
    ) -> Predictions:
        """Goes past the files that can't be read, unless all are.

        `names` has those to show in place of some paths, and `unreadable` the inputs that are lost already.
        """
        # Features of passing inputs aren't worth keeping.
        with tempfile.TemporaryDirectory() as cache_dir, self.run.overrides.watched():
            run = replace(self.run, cache_dir=Path(cache_dir))
            prediction, causes = (
                self._prediction(run.setup(self.stage), query)
                if query.paths or not unreadable
                else (None, {})
            )
            skipped = dict(unreadable)
            for path, cause in causes.items():
                skipped[names.get(path, path)] = cause.replace(path, names.get(path, path))
            if prediction is None:
                first, *others = dict.fromkeys(skipped.values())
                raise UserError(f"No input can be used:{listed([first, *others])}" if others else first)
            records = without_private_keys(run.evaluate(self.stage, prediction, self.state).records)
        for name, cause in skipped.items():
            log.warning(f"Skipped: {cause}" if name in cause else f"Skipped {name}: {cause}")
        for record in records:
            record |= {key: names[x] for key, x in record.items() if isinstance(x, str) and x in names}
        return Predictions(records, skipped, idle_bindings(self.run, self.stage, "a prediction"))

    def _prediction(self, setup: Setup, query: Query) -> tuple[Evaluation | None, dict[str, str]]:
        """For the usable inputs, if there are any. It also returns the cause for each other one."""
        task, root = self.stage.task, query.root or next((path.parent for path in query.paths), None)

        def prediction(paths: Sequence[Path]) -> Evaluation:
            return task.prediction(setup, self.model, query._replace(paths=paths, root=root))

        if not query.paths:
            require(
                task.predicts_for_text_alone, "Give predict the path of an image or a folder, or a PIL image."
            )
            return prediction([]), {}
        paths, causes = task.readable_inputs(setup, query.paths)
        try:
            return prediction(paths) if paths else None, causes
        except UserError:
            if len(paths) == 1:
                raise
        # Only the task knows what else it needs of a file, so it is asked about each alone.
        for path in paths:
            try:
                prediction([path])
            except UserError as error:
                causes[str(path)] = str(error)
        paths = [path for path in paths if str(path) not in causes]
        return prediction(paths) if paths else None, causes


def idle_bindings(run: Run, stage: Stage, use: str) -> list[str]:
    """Those that no process has read. It warns of each."""
    first, *others = run.group.gather(run.overrides.idle(stage.name))
    idle = [name for name in first if all(name in other for other in others)]
    for name in idle if run.group.is_rank_0 else ():
        log.warning(f"--gin_bindings: {name} has no effect on {use} with stage {stage.name}.")
    return idle


def warn_if_untrained(source: Trained) -> None:
    """Says so if the best checkpoint, which `source` holds, is the one from before its stage has trained."""
    if note := source.run.checkpoints(source.stage).untrained_note():
        log.warning(f"{note} To take another step, give --step.")


def load_checkpoint(run: Run, stage_name: str | None, step: int | None) -> Trained:
    """By default, the last stage's best."""
    checkpoints = last_trained_stage(run.folder, stage_name)
    step = checkpoints.best_step() if step is None else step
    state = state_in(checkpoints.read(step)[0]).averaged().replace(controls=None)
    stage = run.experiment.stage(checkpoints.stage)
    return trained(run, stage, lambda setup, model: state, str(checkpoints.path(step)))


def trained(run: Run, stage: Stage, read: Callable[[Setup, nn.Module], TrainState], source: str) -> Trained:
    run = replace(run, new_weights=False)
    with run.overrides.watched():
        with run.assets.required():
            model = run.model(stage)
        state = read(run.setup(stage), model)
    tensors = weights_of(model)
    require_fit(tensors, state.weights(), source)
    others = state.replace(params={}, buffers={}, frozen={})
    with explaining_lack_of_memory(f"the weights of stage {stage.name}", FEWER_WEIGHTS):
        moved = map_tensors(lambda leaf: leaf.to(run.group.device, copy=True), others)
        # Each weight takes the place of the model's own at once, so that the device never holds both sets.
        for name, weight in state.weights().items():
            replace_memory_(tensors[name], weight.detach())
    params, buffers, frozen = (
        {name: tensors[name].detach() for name in names}
        for names in (state.params, state.buffers, state.frozen)
    )
    moved = moved.replace(step=state.step, rng=state.rng, params=params, buffers=buffers, frozen=frozen)
    return Trained(run, stage, model, moved)
