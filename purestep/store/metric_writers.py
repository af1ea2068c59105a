"""Writes curves, samples and figures: to TensorBoard, to files, and optionally to Weights & Biases."""

import html
import importlib.util
import io
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote

import numpy as np

from purestep.data.images.png import png_bytes
from purestep.stage import Wandb
from purestep.store.checksums import Checksums
from purestep.store.run_folder import LOGGED, RunFolder
from purestep.task import Sample
from purestep.utils.errors import UserError, require
from purestep.utils.files import read_text
from purestep.utils.writing import append, explain_write_errors, write_atomically


class Point(NamedTuple):
    """What is logged at one step.

    Attributes:
        step: the stage's step.
        values: numbers by name. Each name starts with a group, such as "train/" or "val/".
        samples: examples with what the model says of them.
        figure: the task's figure, uint8 [height, width, 3].
        texts: a callback's texts, by name.
        images: a callback's images by name, each uint8 [height, width, 3].
    """

    step: int
    values: Mapping[str, float]
    samples: Sequence[Sample]
    figure: np.ndarray | None
    texts: Mapping[str, str] = {}
    images: Mapping[str, np.ndarray] = {}


def add_group_names(values: Mapping[str, float]) -> dict[str, float]:
    """Returns the `values` of a log line as a `Point` has them, with "train/" before each plain name."""
    return {name if "/" in name else f"train/{name}": value for name, value in values.items()}


class Writer(Protocol):
    """A destination for what one stage of a run logs. Only rank 0 has any."""

    def write(self, point: Point) -> None:
        """Writes what this destination shows of the `point`."""


class TensorBoardWriter:
    """A `Writer` of TensorBoard's event files.

    torch's SummaryWriter writes in a thread of its own, which a full disk kills with half a record written.

    Args:
        run: the run folder.
        stage: the stage's name.
        first_step: the first step that this launch writes.
        config: the run's settings, which are shown as a text.
    """

    def __init__(self, run: Path, stage: str, first_step: int, config: str = "") -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from torch.utils.tensorboard import summary

        # TensorBoard reads the files in the order of their names.
        self._file = run / "tensorboard" / stage / f"events.out.tfevents.{time.time():.6f}"
        with explain_write_errors(self._file):
            self._file.parent.mkdir(parents=True, exist_ok=True)
        events: list[dict[str, Any]] = [{"file_version": "brain.Event:2"}]
        # This start hides what a killed launch wrote from that step on.
        events.append({"step": first_step, "session_log": SessionLog(status=SessionLog.START)})
        if config:
            events.append({"step": first_step, "summary": summary.text("config", _as_preformatted(config))})
        self._append(events)

    def write(self, point: Point) -> None:
        from torch.utils.tensorboard import summary

        summaries = [summary.scalar(name, value) for name, value in point.values.items()]
        for number, sample in enumerate(point.samples):
            summaries.append(summary.text(f"samples/{number}", _as_preformatted(sample.line())))
            if sample.pixels is not None:
                summaries.append(summary.image(f"samples/{number}", sample.pixels, dataformats="HWC"))
        if point.figure is not None:
            summaries.append(summary.image("figure", point.figure, dataformats="HWC"))
        summaries += [summary.text(name, _as_preformatted(text)) for name, text in point.texts.items()]
        summaries += [summary.image(name, pixels, dataformats="HWC") for name, pixels in point.images.items()]
        self._append([{"step": point.step, "summary": entry} for entry in summaries])

    def _append(self, events: Sequence[Mapping[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        content = io.BytesIO()
        records = RecordWriter(content)
        for fields in events:
            records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        append(self._file, content.getvalue())


def _as_preformatted(text: str) -> str:
    """Returns the text inside <pre>, where alone TensorBoard doesn't read it as Markdown."""
    return f"<pre>{html.escape(text)}</pre>"


class FileWriter:
    """A `Writer` that keeps the figures, texts and images of a `stage` as plain files of the `run`."""

    def __init__(self, run: Path, stage: str) -> None:
        self._checksums = Checksums(run)
        self._stage = stage

    def write(self, point: Point) -> None:
        if point.figure is not None:
            self._checksums.write(f"figures/{self._stage}_{point.step}.png", png_bytes(point.figure))
        folder = f"{LOGGED}/{self._stage}/{point.step}"
        for name, text in point.texts.items():
            self._checksums.write(
                f"{folder}/{quote(name, safe=' ')}.txt", text.encode(errors="backslashreplace")
            )
        for name, pixels in point.images.items():
            self._checksums.write(f"{folder}/{quote(name, safe=' ')}.png", png_bytes(pixels))


class WandbWriter:
    """A `Writer` to Weights & Biases.

    Each stage's curves have that stage's step as their axis, since W&B's own step can't go back.

    Args:
        settings: the project and the mode.
        run: the run folder, which keeps the id of the W&B run.
        stage: the stage's name.
        config: the run's settings, which W&B shows.
    """

    def __init__(self, settings: Wandb, run: Path, stage: str, config: Mapping[str, str]) -> None:
        require(importlib.util.find_spec("wandb"), "Wandb needs its extra: pip install 'purestep[wandb]'.")
        import wandb

        id_file = run / "wandb" / "id.txt"
        if not id_file.exists():
            write_atomically(id_file, os.urandom(8).hex().encode())
        options: dict[str, Any] = vars(settings) | {"name": settings.name or run.resolve().name}
        try:
            self._run = wandb.init(
                id=read_text(id_file), resume="allow", dir=run, config=dict(config), **options,
                settings=wandb.Settings(console="off", silent=True),
                reinit="create_new",  # Otherwise it would take over, and finish, the user's own active run.
            )  # fmt: skip
        except wandb.Error as error:
            raise UserError(
                f"Weights & Biases: {error} To work without it, bind Wandb.mode='offline'."
            ) from None
        self._stage = stage
        self._image = wandb.Image
        self._html = wandb.Html
        self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")

    def write(self, point: Point) -> None:
        entries: dict[str, Any] = {"step": point.step, **point.values}
        pictured = [sample for sample in point.samples if sample.pixels is not None]
        if pictured:
            entries["samples"] = [self._image(sample.pixels, caption=sample.line()) for sample in pictured]
        if point.figure is not None:
            entries["figure"] = self._image(point.figure)
        entries |= {name: self._html(_as_preformatted(text)) for name, text in point.texts.items()}
        entries |= {name: self._image(pixels) for name, pixels in point.images.items()}
        self._run.log({f"{self._stage}/{name}": value for name, value in entries.items()})

    def close(self) -> None:
        """Finishes the W&B run. A later stage or launch takes it up again."""
        self._run.finish()


@contextmanager
def open_writers(run: RunFolder, stage: str, first_step: int, wandb: Wandb | None) -> Iterator[list[Writer]]:
    """Gives a stage's writers to a `with` block, and closes them after it.

    Args:
        run: the run's folder.
        stage: the stage's name.
        first_step: the first step that this launch writes.
        wandb: the settings for Weights & Biases, or None to go without it.
    """
    with ExitStack() as stack:
        writers: list[Writer] = []
        if wandb:
            writers.append(stack.enter_context(closing(WandbWriter(wandb, run.path, stage, run.settings()))))
        settings = "".join(f"{name} = {value}\n" for name, value in run.settings().items())
        tensorboard = TensorBoardWriter(run.path, stage, first_step, settings)
        yield [*writers, tensorboard, FileWriter(run.path, stage)]
