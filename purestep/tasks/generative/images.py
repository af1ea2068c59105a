"""An image as a pretrained model takes it: its processor's pixels, or its vision tower's cached features.

Shapes: R image tokens, H width, n tokens that stand for the image in a prompt.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from purestep.base.errors import UserError
from purestep.base.progress import Progress
from purestep.base.writing import write_atomically
from purestep.core.functional import functional
from purestep.core.trees import map_tensors, raw_bytes
from purestep.data.images.loading import FULL_SIZE, Images, verified
from purestep.models.pretrained.answering import Pixels, image_features
from purestep.models.pretrained.chat import Chat
from purestep.tasks.common.caching import features_folder
from purestep.tasks.generative.base_model import BaseModel
from purestep.tasks.interface import Setup


class Seen(NamedTuple):
    """It has either `pixels` or `features` [R, H]."""

    tokens: Tensor  # int64 [n]
    grid: Tensor | None  # int64 [1, 3]: the patches in time, height and width, if positions depend on them
    pixels: Pixels | None = None
    features: Tensor | None = None


def pixel_reader(chat: Chat, images: Images) -> Callable[[int], Seen]:
    def read(index: int) -> Seen:
        pixels, tokens = chat.image_inputs(images.open(index, FULL_SIZE))
        return Seen(tokens, pixels.inputs.get("image_grid_thw"), pixels)

    return read


def feature_reader(
    setup: Setup, base: BaseModel, chat: Chat, images: Images, title: str
) -> Callable[[int], Seen]:
    """Fills the cache first. An image has a file of its own, since the number of its features varies."""
    conditions = (base.identity(), chat.processor.image_processor.to_json_string(), setup.stage.precision)
    folder = features_folder(setup, [repr(conditions).encode()])
    digests = images.digests(setup.cache_dir)
    pixels = pixel_reader(chat, verified(images, digests))

    def file(index: int) -> Path:
        return folder / digests[index][:2] / f"{digests[index]}.safetensors"

    @cache
    def tower() -> Callable[[Any], Tensor]:
        model = base.build(base.weights(setup)).to(setup.device)
        weights = dict([*model.named_parameters(), *model.named_buffers()])
        apply = functional(model, image_features, setup.stage.precision)
        return lambda pixels: apply(weights, [map_tensors(lambda x: x.to(setup.device), pixels)])[0].cpu()

    def missing(indices: range) -> list[int]:
        return [index for index in indices if not file(index).exists()]

    def fill(indices: list[int]) -> None:
        with Progress(f"{title} features", len(indices), "images") as progress, torch.no_grad():
            for index in indices:
                seen = pixels(index)
                _write(file(index), seen._replace(pixels=None, features=tower()(seen.pixels)))
                progress.advance()

    fill(missing(range(setup.reduce.rank, len(digests), setup.reduce.processes)))
    setup.barrier()
    fill(missing(range(len(digests))))  # Machines may not share their cache folder.
    tower.cache_clear()
    return lambda index: _read(file(index))


def _checksum(tensors: dict[str, Tensor]) -> int:
    parts = (
        repr((name, x.dtype, x.shape)).encode() + raw_bytes(x).tobytes()
        for name, x in sorted(tensors.items())
    )
    return zlib.crc32(b"".join(parts))


def _write(file: Path, seen: Seen) -> None:
    tensors = {name: x.contiguous() for name, x in seen._asdict().items() if x is not None}
    write_atomically(file, safetensors.torch.save(tensors | {"crc32": torch.tensor(_checksum(tensors))}))


def _read(file: Path) -> Seen:
    with suppress(OSError, KeyError, safetensors.SafetensorError):
        tensors = safetensors.torch.load(file.read_bytes())
        if int(tensors.pop("crc32")) == _checksum(tensors):
            return Seen(tensors["tokens"], tensors.get("grid"), features=tensors["features"])
    raise UserError(f"The cached features {file} are corrupt or gone. Delete the file and run again.")
