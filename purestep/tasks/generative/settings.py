"""A pretrained model together with its data, which the stages that tune it share.

Shapes: B prompts, P prompt tokens, R image tokens, H width.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from purestep.base.errors import require, require_choice, require_int
from purestep.base.words import UNICODE
from purestep.data import kinds
from purestep.data.images.augmentation import centre_crop
from purestep.data.splits import Data, Split
from purestep.models.pretrained.answering import Prompts, image_features
from purestep.models.pretrained.chat import Chat
from purestep.models.pretrained.families import family_of
from purestep.models.pretrained.sources import Pretrained, Source
from purestep.tasks.common.dataset import Splits
from purestep.tasks.generative.base_model import BaseModel
from purestep.tasks.generative.images import Seen, feature_reader, pixel_reader
from purestep.tasks.interface import Record, Setup, Stage

Batch = dict[str, Any]

_KINDS = {"captions": kinds.CAPTIONS, "questions": kinds.QUESTIONS, "images": kinds.IMAGES}
_QUESTION = "{question}"
_PICTURE_SIDE = 160


@dataclass(frozen=True)
class Vlm:
    """A pretrained vision-language model and its data.

    `kind` is "captions", "questions", or "images" for a folder without annotations.
    `prompt` is the user's turn, in which "{question}" stands for the question. `system` comes before it.
    `max_new_tokens` limits a generated text with its end token. Training on a reference never cuts it.
    `image_options` go to the image processor, such as {'do_image_splitting': False}.
    With `cache_features`, the frozen vision tower runs once per image instead of in every step.
    """

    model: Source = field(default_factory=Pretrained)
    kind: str = "captions"
    prompt: str | None = None
    system: str | None = None
    max_new_tokens: int = 32
    image_options: Mapping[str, Any] = field(default_factory=dict)
    cache_features: bool = False
    data: Data = field(default_factory=Data)

    def __post_init__(self) -> None:
        require(isinstance(self.model, Source), "Vlm.model must be @Pretrained() or @RandomVlm().")
        require_choice("Vlm.kind", self.kind, _KINDS)
        require_int("Vlm.max_new_tokens", self.max_new_tokens, minimum=2)
        require(isinstance(self.image_options, Mapping), "Vlm.image_options must be a dictionary.")
        require(
            (_QUESTION in self.template()) == self.has_questions(),
            f"Vlm.prompt must contain {_QUESTION} if Vlm.kind is 'questions', and only then. It is "
            f"{self.prompt!r}, and the kind is {self.kind!r}.",
        )

    def has_questions(self) -> bool:
        return self.kind == "questions"

    def template(self) -> str:
        default = _QUESTION if self.has_questions() else "Describe this image in one short sentence."
        return default if self.prompt is None else self.prompt

    def asking(self, question: str) -> str:
        return self.template().replace(_QUESTION, question)

    def splits(self, setup: Setup) -> Splits:
        return Splits(setup, _KINDS[self.kind]._replace(with_columns=True), self.data)

    def base(self, setup: Setup) -> BaseModel:
        def texts() -> Iterator[str]:
            examples = Examples(self, self.splits(setup).train())
            for index in range(len(examples)):
                yield from (examples.prompt(index), *examples.references(index))

        return setup.memoize((self.model, "base"), lambda: BaseModel.of(self.model, setup, texts))

    def chat(self, setup: Setup, model: Any) -> Chat:
        def build() -> Chat:
            chat = Chat(self.base(setup).processor(self.image_options), model, self.system)
            chat.require_plain(self.template(), "Vlm.prompt")
            return chat

        return setup.memoize((self, "chat"), build)

    def reader(self, setup: Setup, model: Any, name: str) -> Callable[[int], Seen]:
        """For the images of a split. It checks that split's questions first."""
        split, chat = self.splits(setup).split(name), self.chat(setup, model)
        assert split is not None

        def build() -> Callable[[int], Seen]:
            for index, item in enumerate(split.all_items()) if self.has_questions() else ():
                chat.require_plain(item["question"], f"A question about {split.names[split.image_of(index)]}")
            if not self.cache_features:
                return pixel_reader(chat, split.images)
            return feature_reader(setup, self.base(setup), chat, split.images, name)

        return setup.memoize((self, name, setup.stage.train_on, setup.stage.precision), build)


@dataclass(frozen=True)
class Examples:
    """A split's questions, or else its images."""

    vlm: Vlm
    split: Split

    def __len__(self) -> int:
        return self.split.item_count() if self.vlm.has_questions() else len(self.split)

    def image(self, index: int) -> int:
        return self.split.image_of(index) if self.vlm.has_questions() else index

    def prompt(self, index: int) -> str:
        return self.vlm.asking(self.split.item(index)["question"] if self.vlm.has_questions() else "")

    def references(self, index: int) -> list[str]:
        return self.split.item(index)["answers"] if self.vlm.has_questions() else self.split.items(index)

    def columns(self, index: int) -> Record:
        """What reward functions get of an example, besides its references."""
        if not self.vlm.has_questions():
            return self.split.image_columns(index)
        item = self.split.item(index)
        answer = max(item["answers"], key=item["answers"].count, default=None)
        return {"question": item["question"], "answer": answer} | self.split.columns(index)

    def picture(self, index: int) -> np.ndarray:
        return centre_crop(self.split.images, self.image(index), _PICTURE_SIDE, 1.0)


def prompt_batch(model: Any, chat: Chat, stage: Stage, images: Sequence[Seen], texts: Sequence[str]) -> Batch:
    """The fields of `Prompts`, or "images", each one's pixels, in place of "features"."""
    tokens = [
        chat.prompt(UNICODE.composed(text), seen.tokens) for seen, text in zip(images, texts, strict=True)
    ]
    positions = [
        family_of(model).positions(model, own, x.grid) for own, x in zip(tokens, images, strict=True)
    ]
    limit = model.config.text_config.max_position_embeddings
    for own, text in zip(positions, texts, strict=True):
        require(
            own.max() < limit,
            f"With its image, the prompt {text!r:.80} is longer than the model's {limit} positions. "
            "Shorten it, or make the image smaller with Vlm.image_options.",
        )
    columns = {"tokens": tokens, "visible": [torch.ones_like(x, dtype=torch.bool) for x in tokens]}
    columns |= {"positions": positions}
    if images[0].pixels is None:
        columns["features"] = [seen.features for seen in images]  # type: ignore[misc]
    batch: Batch = {name: padded(rows, stage) for name, rows in columns.items()}
    return batch if "features" in batch else batch | {"images": [seen.pixels for seen in images]}


def padded(rows: Sequence[Tensor], stage: Stage) -> Tensor:
    """Rows [length, ...] as one tensor [B, length, ...], with 0 on the right."""
    longest = rows[0].new_zeros(stage.padded_length(max(map(len, rows))), *rows[0].shape[1:])
    return pad_sequence([*rows, longest], batch_first=True)[:-1]


def prompts_of(model: Any, batch: Batch) -> Prompts:
    features = batch["features"] if "features" in batch else image_features(model, batch["images"])
    return Prompts(batch["tokens"], batch["visible"], batch["positions"], features)
