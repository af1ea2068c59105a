"""Turns a conversation into a prompt: with its images' pixels, or with the vision tower's cached features."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from purestep.core.functional import make_functional, use_mode
from purestep.core.lazy_tensors import materialize
from purestep.core.trees import Params, map_tensors
from purestep.core.weight_places import get_weights
from purestep.data.images.image_files import Images, verify_on_open
from purestep.models.pretrained.prompts import Inputs, Prompt
from purestep.models.pretrained.vision_tower import list_tower_parameters, remove_pixels, run_vision_tower
from purestep.tasks.common.feature_cache import FeatureCache, fill_cache
from purestep.tasks.generative.base_model import BaseModel
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.chat_template import Conversation
from purestep.tasks.generative.examples import Example, Examples, open_images
from purestep.tasks.interface import Setup
from purestep.utils.errors import require
from purestep.utils.writing import warn_if_write_fails

# Gives the prompt of a conversation that has the example's images.
Encoder = Callable[[Example, Conversation], Prompt]
TRAINED_WITHOUT_CACHE = "This stage was trained without cached features, so bind Vlm.cache_features=False."


def pixel_encoder(chat: Chat, images: Images) -> Encoder:
    """Returns an `Encoder` whose prompts hold pixels, which the processor of `chat` makes from `images`."""

    def encode(example: Example, conversation: Conversation) -> Prompt:
        with example.name_in_errors():
            return chat.encode_with(conversation, open_images(images, example))

    return encode


def feature_encoder(
    setup: Setup, base: BaseModel, chat: Chat, model: Any, examples: Examples, title: str
) -> Encoder:
    """Fills the cache, and returns an `Encoder` whose prompts hold the vision tower's features.

    The tower gets one conversation's images at a time, so their features don't depend on other examples.

    Args:
        setup: the stage's setup.
        base: the pretrained model's settings.
        chat: its processor and chat template.
        model: gives the vision tower, which must still have the pretrained weights.
        examples: the conversations to encode.
        title: what the progress bar calls them, such as "train".
    """
    images = examples.split.images
    conditions = (base.identity(), chat.processor.image_processor.to_json_string(), setup.stage.precision)
    digests = images.digests(setup.cache_dir)
    identity = [b"conversations", repr((conditions, images.bits)).encode()]
    encoder = _FeatureEncoder(
        FeatureCache.for_encoder(setup, identity), chat, verify_on_open(images, digests), digests
    )

    @cache
    def get_tower_weights() -> Params:
        """Returns the model's weights, of which the tower's must be the pretrained ones."""
        weights = get_weights(model)
        if setup.lazy_weights:  # With fsdp the state has the tower, and the step checks that it is this one.
            pretrained = base.build(base.load_weights(setup), is_lazy=True)
            tower = {
                name: materialize(pretrained.get_parameter(name)) for name in list_tower_parameters(model)
            }
            return weights | {name: weight.detach().to(setup.device) for name, weight in tower.items()}
        if setup.new_weights:
            return weights
        pretrained = base.load_weights(setup)
        require(
            all(
                name in pretrained and torch.equal(model.get_parameter(name).cpu(), pretrained[name])
                for name in list_tower_parameters(model)
            ),
            TRAINED_WITHOUT_CACHE,
        )
        return weights

    def run_tower(inputs: Inputs) -> Inputs:
        weights = dict(get_tower_weights())  # Other runs read this cache too.
        apply = make_functional(model, run_vision_tower, setup.stage.precision)
        with torch.no_grad(), use_mode(model, training=False):
            features = apply(weights, map_tensors(lambda tensor: tensor.to(setup.device), inputs))
        return map_tensors(lambda tensor: tensor.to("cpu", copy=True), features)

    def chunk_of(index: int) -> Path | None:
        example = examples[index]
        return encoder.chunk_path(example) if example.images else None

    # The examples of one entry share their images, so one process takes them all.
    owners = [examples.find_entry(index) for index in range(len(examples))]
    fill_cache(
        setup, owners, chunk_of, lambda index: encoder.add(examples[index], run_tower), title, "examples"
    )
    return encoder.encode


@dataclass(frozen=True)
class _FeatureEncoder:
    """Keeps a chunk of features for each list of images, and one of tokens for each text about them.

    The tokens are cached too because the processor needs the images to make them.
    """

    cache: FeatureCache
    chat: Chat
    images: Images
    digests: Sequence[str]

    def chunk_path(self, example: Example, text: str = "") -> Path:
        """Returns the file of the features of the images of `example` or, with a `text`, of its tokens."""
        return self.cache.chunk_path(ascii([[self.digests[index] for index in example.images], text]))

    def add(self, example: Example, run_tower: Callable[[Inputs], Inputs]) -> None:
        """Caches the tokens of `example` and, unless they are there, the features that `run_tower` gives."""

        def process(text: str) -> tuple[Inputs, None]:
            inputs = self._process_and_keep_tokens(example, text)
            if not self.chunk_path(example).exists():
                self.cache.write(self.chunk_path(example), [_serialize(run_tower(inputs))])
            return inputs, None

        with example.name_in_errors():
            self.chat.encode(example.conversation, process)

    def encode(self, example: Example, conversation: Conversation) -> Prompt:
        """Returns the prompt of `conversation`, with the cached features of the images of `example`."""

        def process(text: str) -> tuple[Inputs, Inputs | None]:
            if not example.images:
                return self.chat.process(text, []), None
            features = _deserialize(self.cache.read(self.chunk_path(example)))
            tokens = self.cache.try_read(self.chunk_path(example, text))
            if tokens is None:
                return remove_pixels(self._process_and_keep_tokens(example, text)), features
            return _deserialize(tokens), features

        with example.name_in_errors():
            return self.chat.encode(conversation, process)

    def _process_and_keep_tokens(self, example: Example, text: str) -> Inputs:
        """Returns the processor's outputs, and caches those that aren't pixels."""
        inputs = self.chat.process(text, open_images(self.images, example))
        with warn_if_write_fails():
            self.cache.write(self.chunk_path(example, text), [_serialize(remove_pixels(inputs))])
        return inputs


def _serialize(tensors: Inputs) -> bytes:
    file = io.BytesIO()
    torch.save(tensors, file)
    return file.getvalue()


def _deserialize(record: bytes) -> Inputs:
    return torch.load(io.BytesIO(record), weights_only=True)
