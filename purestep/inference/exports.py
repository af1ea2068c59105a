"""A trained model as a folder of its own. Loading one imports neither Orbax nor jax."""

import logging
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image

from purestep import __version__
from purestep.base.errors import require
from purestep.base.writing import atomic, write_atomically
from purestep.config import config
from purestep.config.gin_syntax import render
from purestep.config.overrides import Overrides
from purestep.core.scaler import loss_scaler
from purestep.core.state import TrainState
from purestep.driver.run import Run, Scope, open_run
from purestep.inference.inputs import Input, Predictions, flattened, saved
from purestep.inference.model_card import model_card
from purestep.inference.trained import Trained, load_checkpoint, trained
from purestep.runtime.process_group import ProcessGroup
from purestep.store import lineage, logs
from purestep.store.assets import AssetStore
from purestep.store.export_format import EXPORT_VERSION, verified_description, write_description
from purestep.store.run_folder import EXPORT_DESCRIPTION, EXPORTED_WEIGHTS, METRICS, RunFolder, RunInfo
from purestep.tasks.interface import Query, Setup


def export(source: Trained, out: Path, merge: bool = False) -> dict[str, Any]:
    """It writes the folder atomically. Returns its description."""
    run, stage, model, state = source
    require(
        not os.path.lexists(out) or (out.is_dir() and not any(out.iterdir())),
        f"{out} exists already, and an export overwrites nothing. Choose another folder.",
    )
    weights = {name: tensor.cpu().contiguous() for name, tensor in state.weights().items()}
    own_format = stage.task.export_format(run.setup(stage), model)
    require(
        own_format or not merge, f"--merge is for pretrained models, and not for {type(stage.task).__name__}."
    )
    files = stage.task.export_files(run.setup(stage), weights)
    description: dict[str, Any] = {
        "format_version": EXPORT_VERSION if own_format else 1,
        "purestep": __version__,
        "task": type(stage.task).__name__,
        "stage": stage.name,
        "step": int(state.step),
        "rng": int(state.rng),
        "scores": _scores(run.folder, stage.name, int(state.step)),
        "bindings": [f"{each.key} = {render(each.value)}" for each in run.overrides.given],
    }
    trained_on = lineage.without_paths(lineage.lineages_of(run.folder)[stage.name])
    sources = run.folder.sources()
    marks = {
        split: lineage.mark(trained_on, lineage.image_digests(sources, split), split)
        for split in description["scores"]
    }
    description["not_held_out"] = {split: mark for split, mark in marks.items() if mark}
    with atomic(out.resolve(), "the export ") as partial:
        partial.mkdir()
        if own_format:
            use = own_format.write(weights, partial, out.resolve(), merge)
        else:
            use, files = "", {EXPORTED_WEIGHTS: safetensors.torch.save(weights), **files}
        for name, content in files.items():
            write_atomically(partial / name, content)
        RunFolder(partial).write_config(config.for_prediction(run.overrides.built or run.folder.config()))
        run.assets.copy_requested(partial)
        lineage.write_lineages(partial, {stage.name: trained_on})
        description = write_description(partial, description)
        # It has no checksum, since people add to it.
        write_atomically(partial / "README.md", model_card(source, description, partial, use).encode())
    return description


def _scores(run: RunFolder, stage: str, step: int) -> dict[str, dict[str, float]]:
    """Those that the run has recorded for this very step."""
    result = run.results().get(stage, {})
    best, test = result.get("best") or {}, result.get("test", {})
    scores = {
        "val": best["scores"] if best.get("step") == step else _logged_scores(run, stage, step),
        "test": test["scores"] if test.get("step") == step else {},
    }
    return {split: own for split, own in scores.items() if own}


def _logged_scores(run: RunFolder, stage: str, step: int) -> dict[str, float]:
    if fault := logs.fault(run.path, METRICS):
        logging.getLogger("purestep").warning(f"{fault}, so the export gives no validation scores.")
        return {}
    line = next((line for line in logs.lines_of(run.path, METRICS, stage) if line["step"] == step), {})
    return {name[4:]: value for name, value in line.items() if name.startswith("val/") and value is not None}


def open_model(
    path: Path,
    group: ProcessGroup,
    stage: str | None = None,
    step: int | None = None,
    bindings: Sequence[str] = (),
) -> Trained:
    """An export, or a checkpoint of a run."""
    if not (path / EXPORT_DESCRIPTION).exists():
        require(
            not (path / EXPORTED_WEIGHTS).exists(), f"The export {path} has lost its {EXPORT_DESCRIPTION}."
        )
        return load_checkpoint(open_run(path, group=group, bindings=bindings), stage, step)
    require((stage, step) == (None, None), "An export holds one model, so --stage and --step don't apply.")
    description = verified_description(path)
    folder = RunFolder(path)
    experiment, used = config.build(folder.config().overridden(bindings), is_stored=True)
    info = RunInfo([description["stage"]], shards=1, threads=torch.get_num_threads())
    assets = AssetStore(path, group, writable=False)
    run = Run(folder, replace(experiment, workers=0), info, group, assets, overrides=Overrides(used))
    step_, rng = (torch.tensor(description[name]) for name in ("step", "rng"))
    exported = experiment.stage(description["stage"])

    def state(setup: Setup, model: torch.nn.Module) -> TrainState:
        own_format = exported.task.export_format(setup, model) if description["format_version"] > 1 else None
        weights = (
            own_format.read(path) if own_format else safetensors.torch.load_file(path / EXPORTED_WEIGHTS)
        )
        return TrainState(step_, {}, {}, weights, (), loss_scaler(), rng, torch.tensor(0))

    return trained(run, exported, state, str(path))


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
        """
        inputs = list(flattened(paths))
        require(inputs, "Give predict the path of an image or a folder, or a PIL image.")
        texts = [text] if isinstance(text, str) else text
        run, files, names, unreadable = self._trained.run, [], {}, {}
        with tempfile.TemporaryDirectory() as folder:
            for position, each in enumerate(inputs):
                if not isinstance(each, Image.Image):
                    files.append(Path(each).expanduser())
                    continue
                name = f"<image {position}>"
                try:
                    files.append(saved(each, Path(folder), position))
                    names[str(files[-1])] = name
                except (OSError, SyntaxError, ValueError) as error:  # Pillow reads a file only now.
                    unreadable[name] = f"Can't read the image {name}: {str(error).rstrip('.')}."
            with self._scope.active(run if run.folder.is_run() else None):
                return self._trained.predict(Query(files, texts, count), names, unreadable)


def load(path: str | Path, device: str | torch.device = "cpu", bindings: str | Sequence[str] = ()) -> Model:
    """Loads a trained model, whose `predict` method takes new inputs.

    `path` is an export, or a run, of which it takes the best checkpoint. `bindings` override its settings,
    as "Decoding.beams=5" does. Your program's gin configuration, modules, threads and deterministic mode
    stay as they are.
    """
    folder, bindings = Path(path).expanduser(), [bindings] if isinstance(bindings, str) else bindings
    scope = Scope(folder)
    with scope.active():
        return Model(open_model(folder, ProcessGroup(torch.device(device)), bindings=bindings), scope)
