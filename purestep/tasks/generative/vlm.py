"""A pretrained model together with its data, which the stages that tune it share."""

import gc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from purestep.data import kinds
from purestep.data.formats.question_formats import CAPTION_PROMPT
from purestep.data.formats.turns import text_of_turn
from purestep.data.packed import Split
from purestep.data.splits import Data
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.introspection import position_limit
from purestep.models.pretrained.model_specs import Pretrained, Source
from purestep.tasks.common.dataset import Splits
from purestep.tasks.generative.base_model import BaseModel
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.chat_template import asks_for_date, fix_date_
from purestep.tasks.generative.examples import QUESTION, Examples, Wording, require_readable
from purestep.tasks.generative.fast_path_probe import probe_model
from purestep.tasks.generative.images import Encoder, feature_encoder, pixel_encoder
from purestep.tasks.generative.token_limit import TOO_LONG, Limit, fit_to_limit, longest_reference
from purestep.tasks.interface import Setup
from purestep.utils.errors import require, require_choice, require_int

KINDS = {
    kind.name: kind._replace(with_columns=True, as_written=True)
    for kind in (kinds.CAPTIONS, kinds.QUESTIONS, kinds.CONVERSATIONS, kinds.IMAGES)
}


@dataclass(frozen=True)
class Vlm:
    """A pretrained model and its data.

    `kind` is "conversations", "questions", "captions", or "images" for a folder without annotations.
    `prompt` is the user's turn, in which "{question}" stands for the data's. `system` comes before it.
    `max_new_tokens` limits a generated text with its end token. Unset, it fits the references.
    `max_length` limits a conversation, by default to the model's positions or the `ceiling`, whichever is
    less. `too_long` says what to do with a longer one: "refuse", "cut" or "leave_out".
    `image_options` go to the image processor, such as {'do_image_splitting': False}.
    With `cache_features`, the frozen vision tower runs once per image instead of in every step.
    """

    model: Source = field(default_factory=Pretrained)
    kind: str = "captions"
    prompt: str | None = None
    system: str | None = None
    max_new_tokens: int | None = None
    max_length: int | None = None
    too_long: str = "refuse"
    image_options: Mapping[str, Any] = field(default_factory=dict)
    cache_features: bool = False
    data: Data = field(default_factory=Data)
    ceiling: int | None = 16_384  # Positions alone would admit texts that no memory holds.

    def __post_init__(self) -> None:
        require(isinstance(self.model, Source), "Vlm.model must be @Pretrained() or @RandomVlm().")
        require_choice("Vlm.kind", self.kind, KINDS)
        require_choice("Vlm.too_long", self.too_long, TOO_LONG)
        for name in ("max_new_tokens", "max_length", "ceiling"):
            if getattr(self, name) is not None:
                require_int(f"Vlm.{name}", getattr(self, name), minimum=2)
        require(isinstance(self.image_options, Mapping), "Vlm.image_options must be a dictionary.")
        require(
            (QUESTION in self.wording().prompt) == self.has_questions(),
            f"Vlm.prompt must contain {QUESTION} if Vlm.kind is 'questions' or 'conversations', and only "
            f"then. It is {self.prompt!r}, and the kind is {self.kind!r}.",
        )

    def has_questions(self) -> bool:
        return self.kind in ("questions", "conversations")

    def wording(self) -> Wording:
        default = QUESTION if self.has_questions() else CAPTION_PROMPT
        return Wording(default if self.prompt is None else self.prompt, self.system)

    def splits(self, setup: Setup) -> Splits:
        return Splits(setup, KINDS[self.kind], self.data)

    def base(self, setup: Setup) -> BaseModel:
        def texts() -> Iterator[str]:
            for example in Examples(self.splits(setup).train(), self.has_questions(), self.wording()):
                yield from (*map(text_of_turn, example.conversation.turns), *example.separate_answers())

        return setup.memoize((self.model, "base"), lambda: BaseModel.of(self.model, setup, texts))

    def chat(self, setup: Setup) -> Chat:
        def build() -> Chat:
            base = self.base(setup)
            processor = base.processor(self.image_options)
            if asks_for_date(processor):  # A resume or a replay on another day must see the same prompts.
                stored = setup.assets.get("date.txt", lambda: date.today().isoformat().encode(), "*")
                fix_date_(processor, date.fromisoformat(stored.decode()))
            chat = Chat(processor, base.config, base.generation_config)
            for name in ("prompt", "system"):
                chat.require_plain(getattr(self, name) or "", f"Vlm.{name}")
            return chat

        return setup.memoize((self, "chat"), build)

    def fast_paths(self, setup: Setup) -> FastPaths:
        """Returns those that the run has stored. Its first launch finds them by a probe."""
        base, chat = self.base(setup), self.chat(setup)

        def probe() -> bytes:
            paths = probe_model(base.build(base.weights(setup)), chat, setup.device)
            gc.collect()  # A model has cycles, and would stay in memory beside the one that is trained.
            return paths.to_json()

        return FastPaths.from_json(setup.assets.get("fast_paths.json", probe))

    def limit(self, setup: Setup) -> Limit:
        positions = position_limit(self.base(setup).config)
        require(
            not (positions and self.max_length and self.max_length > positions),
            f"Vlm.max_length is {self.max_length}, but the model has only {positions} positions.",
        )
        if not self.max_length and self.ceiling and (positions is None or self.ceiling < positions):
            return Limit(self.ceiling, self.too_long, is_ceiling=True)
        return Limit(self.max_length or positions, self.too_long)

    def examples(self, setup: Setup, name: str) -> Examples | None:
        """Returns a split's examples, once it has checked that the model can take each as it is written."""
        split = self.splits(setup).train() if name == "train" else self.splits(setup).split(name)
        if split is None:
            return None
        chat, limit = self.chat(setup), self.limit(setup)
        return setup.memoize((self, name, setup.stage.train_on), lambda: self.check(split, chat, limit, name))

    def check(self, split: Split, chat: Chat, limit: Limit, title: str) -> Examples:
        examples = Examples(split, self.has_questions(), self.wording())
        require_readable(chat, examples)
        return fit_to_limit(chat, examples, limit, title)

    def training_examples(self, setup: Setup) -> Examples:
        examples = self.examples(setup, "train")
        assert examples is not None
        return examples

    def longest_training_reference(self, setup: Setup) -> int:
        """Returns its tokens. The run keeps the number, since a prediction has no data."""

        def measure() -> bytes:
            return str(longest_reference(self.chat(setup), self.training_examples(setup))).encode()

        return int(setup.assets.get("longest_reference.txt", measure))

    def uses_cache(self, setup: Setup) -> bool:
        return self.cache_features and self.fast_paths(setup).tower_once

    def encoder(self, setup: Setup, model: Any, name: str) -> Encoder:
        """Returns the function that gives the prompts of a split's examples."""
        examples, chat = self.examples(setup, name), self.chat(setup)
        assert examples is not None
        if not self.uses_cache(setup):
            return pixel_encoder(chat, examples.split.images)
        return setup.memoize(
            (self, "features", name, setup.stage.train_on, setup.stage.precision),
            lambda: feature_encoder(setup, self.base(setup), chat, model, examples, name),
        )
