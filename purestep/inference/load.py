"""Opens a run's checkpoint or an export as a model. Loading an export imports neither Orbax nor jax."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image

from purestep.core.scaler import loss_scaler
from purestep.core.state import TrainState
from purestep.data.formats.writing import write_image, write_rows
from purestep.driver.run import Scope, build_stored, open_run
from purestep.inference.inputs import Input, Predictions, flattened
from purestep.inference.model_check import find_difference_in_export, find_difference_in_run, open_checked
from purestep.inference.trained_model import Trained, load_checkpoint, trained, warn_if_untrained
from purestep.runtime.process_group import ProcessGroup, alone
from purestep.store.export_format import verified_description
from purestep.store.run_folder import EXPORT_DESCRIPTION, EXPORTED_WEIGHTS, RunFolder, RunInfo
from purestep.tasks.interface import Query, Setup
from purestep.utils.errors import require


def open_checkpoint(
    path: Path,
    group: ProcessGroup,
    stage: str | None = None,
    step: int | None = None,
    bindings: Sequence[str] = (),
    trust_code: bool = False,
    data: Path | None = None,
) -> Trained:
    """Opens a checkpoint of a run, by default the last stage's best, and checks it against today's code."""

    def open_with(bindings: Sequence[str]) -> Trained:
        return load_checkpoint(open_run(path, data, group, bindings, trust_code), stage, step)

    source = open_checked(RunFolder.existing(path).path, open_with, bindings, find_difference_in_run)
    if step is None:
        warn_if_untrained(source)
    return source


def open_model(
    path: Path,
    group: ProcessGroup,
    stage: str | None = None,
    step: int | None = None,
    bindings: Sequence[str] = (),
    trust_code: bool = False,
) -> Trained:
    """Opens an export, or a checkpoint of a run."""
    if not (path / EXPORT_DESCRIPTION).exists():
        require(
            not (path / EXPORTED_WEIGHTS).exists(), f"The export {path} has lost its {EXPORT_DESCRIPTION}."
        )
        return open_checkpoint(path, group, stage, step, bindings, trust_code)
    require((stage, step) == (None, None), "An export holds one model, so --stage and --step don't apply.")
    description = verified_description(path)
    open_with = partial(_open_export, path, description, group, trust_code)
    return open_checked(path, open_with, bindings, partial(find_difference_in_export, description))


def _open_export(
    path: Path, description: dict[str, Any], group: ProcessGroup, trust_code: bool, bindings: Sequence[str]
) -> Trained:
    info = RunInfo([description["stage"]], shards=1, threads=torch.get_num_threads())
    run = build_stored(RunFolder(path), info, group, bindings, trust_code)
    run = replace(run, experiment=replace(run.experiment, workers=0))
    step, rng = (torch.tensor(description[name]) for name in ("step", "rng"))
    stage = run.experiment.stage(description["stage"])

    def read_state(setup: Setup, model: torch.nn.Module) -> TrainState:
        task_format = (
            stage.task.export_format(setup, model) if description["weights_layout"] == "task" else None
        )
        weights = (
            task_format.read(path) if task_format else safetensors.torch.load_file(path / EXPORTED_WEIGHTS)
        )
        return TrainState(step, {}, {}, weights, (), loss_scaler(), rng, torch.tensor(0))

    return trained(run, stage, read_state, str(path))


@dataclass(frozen=True)
class Model:
    """What `load` returns."""

    _trained: Trained
    _scope: Scope

    def predict(
        self, *paths: Input | Iterable[Input], text: str | Sequence[str] = (), count: int | None = None
    ) -> Predictions:
        """One record for each image, or for each image and `text`, as from `purestep predict --json`.

        It takes files, folders, PIL images and lists of these. A PIL image is named by its position among
        them, as "<image 0>". What can't be read gets a warning and no record, and the result's attribute
        `skipped` maps its name to the cause.

        A pretrained model also takes a `text` alone, or conversations: lists of turns, or rows of data.
        It gives one record for each, with the "answer" to its last question.
        """
        inputs, texts = list(flattened(paths)), [text] if isinstance(text, str) else text
        run, files, names, unreadable = self._trained.run, [], {}, {}
        with tempfile.TemporaryDirectory() as folder:
            if rows := [item for item in inputs if isinstance(item, Mapping)]:
                require(len(rows) == len(inputs), "Give predict either conversations, or paths and images.")
                require(
                    self._trained.stage.task.predicts_for_text_alone, "This model takes no conversations."
                )
                files, inputs = [Path(folder, "conversations.jsonl")], []
                write_rows(rows, files[0])
                names = {f"{files[0].name}, line {i + 1}": f"<conversation {i}>" for i in range(len(rows))}
            for position, each in enumerate(inputs):
                if not isinstance(each, Image.Image):
                    files.append(Path(each).expanduser())  # type: ignore[arg-type]
                    continue
                name = f"<image {position}>"
                try:
                    files.append(write_image(each, Path(folder), str(position)))
                    names[str(files[-1])] = name
                except (OSError, SyntaxError, ValueError) as error:  # Pillow reads a file only now.
                    unreadable[name] = f"Can't read the image {name}: {str(error).rstrip('.')}."
            with self._scope.active(run if run.folder.is_run() else None):
                return self._trained.predict(Query(files, texts, count), names, unreadable)


def load(
    path: str | Path,
    device: str | torch.device = "cpu",
    bindings: str | Sequence[str] = (),
    trust_code: bool = False,
) -> Model:
    """Loads a trained model, whose `predict` method takes new inputs.

    `path` is an export, or a run, of which it takes the best checkpoint. `bindings` override its settings,
    as "Decoding.beams=5" does. Your program's gin configuration, modules, threads and deterministic mode
    stay as they are. With `trust_code`, it also imports modules that you haven't trained with or installed.
    """
    folder, bindings = Path(path).expanduser(), [bindings] if isinstance(bindings, str) else bindings
    scope = Scope(folder)
    with scope.active():
        group = alone(device)
        return Model(open_model(folder, group, bindings=bindings, trust_code=trust_code), scope)
