"""Where curves and samples go besides metrics.jsonl: TensorBoard, and optionally Weights & Biases."""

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

from purestep.config.experiment import Wandb
from purestep.data.images.loading import png_bytes
from purestep.store.checksums import Checksums
from purestep.store.run_folder import LOGGED, RunFolder
from purestep.tasks.interface import Sample
from purestep.utils.errors import UserError, require
from purestep.utils.files import read_text
from purestep.utils.writing import append, write_atomically, writing


class Point(NamedTuple):
    """What is known at one step. Each value's name starts with a group, such as "train/" or "val/"."""

    step: int
    values: Mapping[str, float]
    samples: Sequence[Sample]
    figure: np.ndarray | None  # uint8 [height, width, 3]
    texts: Mapping[str, str] = {}  # These two are a callback's, by name.
    images: Mapping[str, np.ndarray] = {}


def grouped(values: Mapping[str, float]) -> dict[str, float]:
    """The values of a log line, under the names that a `Point` has."""
    return {name if "/" in name else f"train/{name}": value for name, value in values.items()}


class Writer(Protocol):
    """Writes one stage of a run, on rank 0."""

    def write(self, point: Point) -> None: ...


class TensorBoardWriter:
    """SummaryWriter writes in a thread of its own, which a full disk kills with half a record written."""

    def __init__(self, run: Path, stage: str, first_step: int, config: str = "") -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from torch.utils.tensorboard import summary

        # TensorBoard reads the files in the order of their names.
        self._file = run / "tensorboard" / stage / f"events.out.tfevents.{time.time():.6f}"
        with writing(self._file):
            self._file.parent.mkdir(parents=True, exist_ok=True)
        # This start hides what a killed launch wrote from that step on.
        start = {"step": first_step, "session_log": SessionLog(status=SessionLog.START)}
        text = {"step": first_step, "summary": summary.text("config", _preformatted(config))}
        self._append([{"file_version": "brain.Event:2"}, start, *[text] * bool(config)])

    def write(self, point: Point) -> None:
        from torch.utils.tensorboard import summary

        summaries = [summary.scalar(name, value) for name, value in point.values.items()]
        for number, sample in enumerate(point.samples):
            summaries.append(summary.text(f"samples/{number}", _preformatted(sample.line())))
            if sample.pixels is not None:
                summaries.append(summary.image(f"samples/{number}", sample.pixels, dataformats="HWC"))
        if point.figure is not None:
            summaries.append(summary.image("figure", point.figure, dataformats="HWC"))
        summaries += [summary.text(name, _preformatted(text)) for name, text in point.texts.items()]
        summaries += [summary.image(name, pixels, dataformats="HWC") for name, pixels in point.images.items()]
        self._append([{"step": point.step, "summary": each} for each in summaries])

    def _append(self, events: Sequence[Mapping[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        records = RecordWriter(content := io.BytesIO())
        for fields in events:
            records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        append(self._file, content.getvalue())


def _preformatted(text: str) -> str:
    """TensorBoard reads text as Markdown, except inside <pre>."""
    return f"<pre>{html.escape(text)}</pre>"


class FileWriter:
    def __init__(self, run: Path, stage: str) -> None:
        self._checksums, self._stage = Checksums(run), stage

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
    """Each stage's curves have that stage's step as their axis, since W&B's own step can't go back."""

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
        self._stage, self._image, self._html = stage, wandb.Image, wandb.Html
        self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")

    def write(self, point: Point) -> None:
        entries: dict[str, Any] = {"step": point.step, **point.values}
        if shown := [self._image(x.pixels, caption=x.line()) for x in point.samples if x.pixels is not None]:
            entries["samples"] = shown
        if point.figure is not None:
            entries["figure"] = self._image(point.figure)
        entries |= {name: self._html(_preformatted(text)) for name, text in point.texts.items()}
        entries |= {name: self._image(pixels) for name, pixels in point.images.items()}
        self._run.log({f"{self._stage}/{name}": value for name, value in entries.items()})

    def close(self) -> None:
        self._run.finish()


@contextmanager
def open_writers(run: RunFolder, stage: str, first_step: int, wandb: Wandb | None) -> Iterator[list[Writer]]:
    with ExitStack() as stack:
        writers: list[Writer] = []
        if wandb:
            writers.append(stack.enter_context(closing(WandbWriter(wandb, run.path, stage, run.settings()))))
        settings = "".join(f"{name} = {value}\n" for name, value in run.settings().items())
        tensorboard = TensorBoardWriter(run.path, stage, first_step, settings)
        yield [*writers, tensorboard, FileWriter(run.path, stage)]
