"""Encodes an example: with its processor's pixels, or with its vision tower's cached features."""

import hashlib
import io
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from purestep.core.functional import functional, mode
from purestep.core.state import weights_of
from purestep.core.trees import map_tensors
from purestep.data.images.loading import Images, verified
from purestep.models.pretrained.parts import image_features, vision_tower_names, without_pixels
from purestep.models.pretrained.prompts import Inputs, Prompt
from purestep.tasks.common.caching import features_folder
from purestep.tasks.generative.base_model import BaseModel
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.examples import Example, Examples, open_images
from purestep.tasks.generative.template import Conversation
from purestep.tasks.interface import Setup
from purestep.utils.errors import UserError, require
from purestep.utils.progress import Progress
from purestep.utils.writing import warn_if_write_fails, write_atomically

# Gives the prompt of a conversation that has the example's images.
Encoder = Callable[[Example, Conversation], Prompt]
TRAINED_WITHOUT_CACHE = "This stage was trained without cached features, so bind Vlm.cache_features=False."


def pixel_encoder(chat: Chat, images: Images) -> Encoder:
    def encode(example: Example, conversation: Conversation) -> Prompt:
        with example.named_in_errors():
            return chat.encode_with(conversation, open_images(images, example))

    return encode


@dataclass(frozen=True)
class _Cache:
    """Holds a file of features for each list of images, and one of tokens for each text about them."""

    folder: Path
    chat: Chat
    images: Images
    digests: Sequence[str]

    def file(self, example: Example, text: str = "") -> Path:
        key = ascii([[self.digests[index] for index in example.images], text])
        name = hashlib.sha256(key.encode()).hexdigest()[:32]
        return self.folder / name[:2] / f"{name}.{'tokens' if text else 'features'}"

    def process(self, example: Example, text: str) -> Inputs:
        """Returns the processor's outputs, and keeps those that aren't pixels."""
        inputs = self.chat.process(text, open_images(self.images, example))
        with warn_if_write_fails():
            _write(self.file(example, text), without_pixels(inputs))
        return inputs

    def add(self, example: Example, tower: Callable[[Inputs], Inputs]) -> None:
        def process(text: str) -> tuple[Inputs, None]:
            inputs = self.process(example, text)
            if not self.file(example).exists():
                _write(self.file(example), tower(inputs))
            return inputs, None

        with example.named_in_errors():
            self.chat.encode(example.conversation, process)

    def encode(self, example: Example, conversation: Conversation) -> Prompt:
        def process(text: str) -> tuple[Inputs, Inputs | None]:
            if not example.images:
                return self.chat.process(text, []), None
            if (features := _read(self.file(example))) is None:
                raise UserError(
                    f"The cached features {self.file(example)} are corrupt or gone. "
                    "Delete the file and run again."
                )
            return _read(self.file(example, text)) or without_pixels(self.process(example, text)), features

        with example.named_in_errors():
            return self.chat.encode(conversation, process)


def feature_encoder(
    setup: Setup, base: BaseModel, chat: Chat, model: Any, examples: Examples, title: str
) -> Encoder:
    """Fills the cache first. `model` gives the vision tower, which must be the pretrained one."""
    conditions = (base.identity(), chat.processor.image_processor.to_json_string(), setup.stage.precision)
    digests = examples.split.images.digests(setup.cache_dir)
    folder = features_folder(
        setup, [b"conversations", repr((conditions, examples.split.images.bits)).encode()]
    )
    stored = _Cache(folder, chat, verified(examples.split.images, digests), digests)

    @cache
    def require_pretrained_tower() -> None:
        if setup.new_weights:
            return
        pretrained = base.weights(setup)
        require(
            all(
                name in pretrained and torch.equal(model.get_parameter(name).cpu(), pretrained[name])
                for name in vision_tower_names(model)
            ),
            TRAINED_WITHOUT_CACHE,
        )

    def tower(inputs: Inputs) -> Inputs:
        require_pretrained_tower()  # Other runs read this cache too.
        apply = functional(model, image_features, setup.stage.precision)
        with torch.no_grad(), mode(model, training=False):
            features = apply(weights_of(model), map_tensors(lambda x: x.to(setup.device), inputs))
        return map_tensors(lambda x: x.to("cpu", copy=True), features)

    def fill(rank: int, processes: int) -> None:
        indices = (index for index in range(len(examples)) if examples.entry(index) % processes == rank)
        missing = [i for i in indices if examples[i].images and not stored.file(examples[i]).exists()]
        with Progress(f"{title} features", len(missing), "examples") as progress:
            for index in missing:
                stored.add(examples[index], tower)
                progress.advance()

    fill(setup.reduce.rank, setup.reduce.processes)
    setup.barrier()
    if setup.reduce.processes > 1:
        fill(0, 1)  # Machines may not share their cache folder.
    return stored.encode


def _write(file: Path, tensors: Inputs) -> None:
    torch.save(tensors, buffer := io.BytesIO())
    write_atomically(file, zlib.crc32(buffer.getvalue()).to_bytes(4) + buffer.getvalue())


def _read(file: Path) -> Inputs | None:
    """Returns None if the file is corrupt or gone."""
    with suppress(OSError):
        content = file.read_bytes()
        if content[4:] and zlib.crc32(content[4:]).to_bytes(4) == content[:4]:
            return torch.load(io.BytesIO(content[4:]), weights_only=True)
    return None
