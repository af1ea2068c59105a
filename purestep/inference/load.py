"""`load` opens a trained model for a Python program, which can then predict for images and conversations."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import torch
from PIL import Image

from purestep.data.formats.row_files import write_image, write_rows
from purestep.data.formats.turns import holds_turns
from purestep.driver.run import RunScope
from purestep.inference.open_model import open_model
from purestep.inference.trained_model import Predictions, TrainedModel
from purestep.runtime.process_group import single_process_group
from purestep.task import Query
from purestep.utils.errors import require

Input: TypeAlias = str | os.PathLike[str] | Image.Image | Mapping[str, Any]


@dataclass(frozen=True)
class Model:
    """A trained model, as `load` returns it."""

    _trained: TrainedModel
    _scope: RunScope

    def predict(
        self, *paths: Input | Iterable[Input], text: str | Sequence[str] = (), count: int | None = None
    ) -> Predictions:
        """Returns one record for each image, or for each image and text, as `purestep predict --json` does.

        Args:
            *paths: files, folders, PIL images and lists of these. A PIL image is named by its position among
                them, as "<image 0>". A pretrained model also takes conversations instead: lists of turns, or
                rows of data. Each of those gets one record, with the "answer" to its last question.
            text: a question, a meme's words or a class, or several such. A pretrained model also takes a
                text without any image.
            count: how many samples a GAN draws, by default 25.

        Returns:
            A list of dictionaries. An input that can't be read gets a warning and no record, and the list's
            attribute `skipped` maps its name to the cause.

        Raises:
            UserError: if none of the inputs can be used.
        """
        inputs = list(_flatten(paths))
        texts = [text] if isinstance(text, str) else text
        rows = [item for item in inputs if isinstance(item, Mapping)]
        run = self._trained.run
        with tempfile.TemporaryDirectory() as folder:
            if rows:
                require(len(rows) == len(inputs), "Give predict either conversations, or paths and images.")
                require(
                    self._trained.stage.task.predicts_for_text_alone, "This model takes no conversations."
                )
                files = _store_conversations(rows, Path(folder))
            else:
                files = _store_images(inputs, Path(folder))
            with self._scope.active(run if run.folder.is_run() else None):
                return self._trained.predict(Query(files.paths, texts, count), files.names, files.unreadable)


def load(
    path: str | Path,
    device: str | torch.device = "cpu",
    bindings: str | Sequence[str] = (),
    trust_code: bool = False,
) -> Model:
    """Loads a trained model, whose `predict` method takes new inputs.

    Your program's gin configuration, modules, threads and deterministic mode stay as they are.

    Args:
        path: an export, or a run folder, of which it takes the best checkpoint.
        device: where the model runs, such as "cpu" or "cuda".
        bindings: one or several gin bindings that override the model's settings, such as "Decoding.beams=5".
        trust_code: lets the folder import modules that you have neither trained with nor installed.

    Raises:
        UserError: if the folder is damaged, or if today's code builds another model than was trained.
    """
    folder = Path(path).expanduser()
    if isinstance(bindings, str):
        bindings = [bindings]
    scope = RunScope(folder)
    with scope.active():
        return Model(
            open_model(folder, single_process_group(device), bindings=bindings, trust_code=trust_code), scope
        )


@dataclass(frozen=True)
class _InputFiles:
    """The inputs of `predict` as files, which is how a task reads them.

    Attributes:
        paths: the user's files and folders, and temporary files for what the user has given from memory.
        names: what the result calls each temporary file, or each line of one.
        unreadable: the cause for each PIL image that couldn't be written, by its name.
    """

    paths: list[Path] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)


def _store_conversations(rows: list[Mapping[str, Any]], folder: Path) -> _InputFiles:
    file = folder / "conversations.jsonl"
    write_rows(rows, file)
    names = {f"{file.name}, line {index + 1}": f"<conversation {index}>" for index in range(len(rows))}
    return _InputFiles([file], names)


def _store_images(inputs: list[Any], folder: Path) -> _InputFiles:
    """Writes the PIL images among the inputs into the folder. The other inputs are paths already."""
    files = _InputFiles()
    for position, item in enumerate(inputs):
        if not isinstance(item, Image.Image):
            files.paths.append(Path(item).expanduser())
            continue
        name = f"<image {position}>"
        try:
            file = write_image(item, folder, str(position))
        except (OSError, SyntaxError, ValueError) as error:  # Pillow reads an image's file only now.
            files.unreadable[name] = f"Can't read the image {name}: {str(error).rstrip('.')}."
        else:
            files.paths.append(file)
            files.names[str(file)] = name
    return files


def _flatten(inputs: Iterable[Any]) -> Iterator[Input]:
    """Yields each path, image and row. A list of turns becomes a row with "messages"."""
    for item in inputs:
        if isinstance(item, list) and holds_turns(item):
            yield {"messages": item}
        elif isinstance(item, str | os.PathLike | Image.Image | Mapping):
            yield item
        else:
            require(
                isinstance(item, list | tuple | Iterator) or hasattr(item, "column_names"),
                "predict takes paths, PIL images, conversations and lists of them, not "
                f"{type(item).__name__}. PIL.Image.fromarray makes an image of an array.",
            )
            yield from _flatten(item)
