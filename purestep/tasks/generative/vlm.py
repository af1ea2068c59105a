"""A pretrained model together with its data, which the stages that tune it share."""

import gc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from purestep.data import kinds
from purestep.data.dataset import Data
from purestep.data.formats.question_formats import CAPTION_PROMPT
from purestep.data.formats.turns import text_of_turn
from purestep.data.packed_split import Split
from purestep.models.pretrained.fast_paths import FastPaths
from purestep.models.pretrained.introspection import get_position_limit
from purestep.models.pretrained.model_specs import ModelSpec, Pretrained
from purestep.tasks.common.task_splits import TaskSplits
from purestep.tasks.generative.base_model import BaseModel, open_base_model
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.chat_template import asks_for_date, fix_date_
from purestep.tasks.generative.examples import QUESTION, Examples, Wording, require_readable
from purestep.tasks.generative.fast_path_probe import probe_model
from purestep.tasks.generative.images import Encoder, feature_encoder, pixel_encoder
from purestep.tasks.generative.token_limit import (
    TOO_LONG,
    TokenLimit,
    fit_to_limit,
    measure_longest_reference,
)
from purestep.tasks.interface import Setup
from purestep.utils.errors import require, require_choice, require_int

KINDS = {
    kind.title(): kind._replace(with_columns=True, as_written=True)
    for kind in (kinds.CAPTIONS, kinds.QUESTIONS, kinds.CONVERSATIONS, kinds.PREFERENCES, kinds.IMAGES)
}
CHAT_KINDS = ("conversations", "preferences")  # Their examples may have several turns, and need no image.


@dataclass(frozen=True)
class Vlm:
    """A pretrained language or vision-language model, and the data on which it is tuned.

    Attributes:
        model: a `Pretrained` model, or a `RandomVlm`.
        kind: what the data holds: "conversations", "preferences", "questions", "captions", or "images" for a
            folder without annotations.
        prompt: the user's turn. For questions and conversations, "{question}" in it stands for the data's
            text. None takes that text as it is, or for captions a plain request for one.
        system: the text of a system turn, for each conversation that has none of its own.
        max_new_tokens: the most tokens of a generated text, with its end token. None fits the references.
        max_length: the most tokens of a conversation. None takes the model's positions or the `ceiling`,
            whichever is less.
        too_long: what happens to a longer conversation: "refuse", "cut" or "leave_out".
        image_options: settings of the model's image processor, such as {'do_image_splitting': False}.
        cache_features: whether the frozen vision tower runs once for each image, and not in every step.
        data: how the data is read and split.
        ceiling: limits a conversation if `max_length` is None, since a model's positions alone would admit
            texts that no memory holds. None sets no such limit.

    Example:
        >>> from purestep.tasks.catalogue import Pretrained, Vlm
        >>> vlm = Vlm(
        ...     Pretrained("HuggingFaceTB/SmolVLM-256M-Instruct"),
        ...     kind="questions",
        ...     prompt="{question} Answer in one word.",
        ... )
    """

    model: ModelSpec = field(default_factory=Pretrained)
    kind: str = "captions"
    prompt: str | None = None
    system: str | None = None
    max_new_tokens: int | None = None
    max_length: int | None = None
    too_long: str = "refuse"
    image_options: Mapping[str, Any] = field(default_factory=dict)
    cache_features: bool = False
    data: Data = field(default_factory=Data)
    ceiling: int | None = 16_384

    def __post_init__(self) -> None:
        require(isinstance(self.model, ModelSpec), "Vlm.model must be @Pretrained() or @RandomVlm().")
        require_choice("Vlm.kind", self.kind, KINDS)
        require_choice("Vlm.too_long", self.too_long, TOO_LONG)
        for name in ("max_new_tokens", "max_length", "ceiling"):
            if getattr(self, name) is not None:
                require_int(f"Vlm.{name}", getattr(self, name), minimum=2)
        require(isinstance(self.image_options, Mapping), "Vlm.image_options must be a dictionary.")
        require(
            (QUESTION in self.get_wording().prompt) == self.has_questions(),
            f"Vlm.prompt must contain {QUESTION} if Vlm.kind is 'questions', 'conversations' or "
            f"'preferences', and only then. It is {self.prompt!r}, and the kind is {self.kind!r}.",
        )

    def has_questions(self) -> bool:
        """Returns whether the data has the user's texts, and not only images with or without captions."""
        return self.kind in ("questions", *CHAT_KINDS)

    def get_wording(self) -> Wording:
        """Returns the words that the run adds to each conversation."""
        default = QUESTION if self.has_questions() else CAPTION_PROMPT
        return Wording(default if self.prompt is None else self.prompt, self.system)

    def get_splits(self, setup: Setup) -> TaskSplits:
        """Returns the splits of the data that the `setup`'s run reads."""
        return TaskSplits(setup, KINDS[self.kind], self.data)

    def get_base_model(self, setup: Setup) -> BaseModel:
        """Returns the model that the `setup`'s run starts from. It is opened once for the run."""

        def list_texts() -> Iterator[str]:
            for example in Examples(
                self.get_splits(setup).train_split(), self.has_questions(), self.get_wording()
            ):
                yield from map(text_of_turn, example.conversation.turns)
                yield from example.list_separate_answers()

        return setup.memoize((self.model, "base"), lambda: open_base_model(self.model, setup, list_texts))

    def get_chat(self, setup: Setup) -> Chat:
        """Returns the model's way to write a conversation. It is made once for the `setup`'s run."""

        def make_chat() -> Chat:
            base = self.get_base_model(setup)
            processor = base.load_processor(self.image_options)
            if asks_for_date(processor):  # A resume or a replay on another day must see the same prompts.
                stored = setup.assets.get("date.txt", lambda: date.today().isoformat().encode(), "*")
                fix_date_(processor, date.fromisoformat(stored.decode()))
            chat = Chat(processor, base.config, base.generation_config)
            for name, text in (("prompt", self.prompt), ("system", self.system)):
                if text:
                    chat.require_plain(text, f"Vlm.{name}")
            return chat

        return setup.memoize((self, "chat"), make_chat)

    def get_fast_paths(self, setup: Setup) -> FastPaths:
        """Returns the fast paths that the `setup`'s run has stored. Its first launch probes for them."""
        base = self.get_base_model(setup)
        chat = self.get_chat(setup)

        def probe() -> bytes:
            paths = probe_model(base.build(base.load_weights(setup), setup.lazy_weights), chat, setup.device)
            gc.collect()  # A model has cycles, and would stay in memory beside the one that is trained.
            return paths.to_json()

        return FastPaths.from_json(setup.assets.get("fast_paths.json", probe))

    def get_token_limit(self, setup: Setup) -> TokenLimit:
        """Returns the limit on a conversation's length, for the model of the `setup`'s run."""
        positions = get_position_limit(self.get_base_model(setup).config)
        if self.max_length:
            require(
                positions is None or self.max_length <= positions,
                f"Vlm.max_length is {self.max_length}, but the model has only {positions} positions.",
            )
            return TokenLimit(self.max_length, self.too_long)
        if self.ceiling and (positions is None or self.ceiling < positions):
            return TokenLimit(self.ceiling, self.too_long, is_ceiling=True)
        return TokenLimit(positions, self.too_long)

    def get_examples(self, setup: Setup, name: str) -> Examples | None:
        """Returns `make_examples` for the split with this `name` in the `setup`'s data, if there is one."""
        splits = self.get_splits(setup)
        split = splits.train_split() if name == "train" else splits.split(name)
        if split is None:
            return None
        chat = self.get_chat(setup)
        limit = self.get_token_limit(setup)
        return setup.memoize(
            (self, name, setup.stage.train_on), lambda: self.make_examples(split, chat, limit, name)
        )

    def make_examples(self, split: Split, chat: Chat, limit: TokenLimit, title: str) -> Examples:
        """Returns a split's examples, after checking that the model can take each as it is written.

        Args:
            split: the data.
            chat: the model's way to write a conversation.
            limit: says which examples are refused, cut or left out.
            title: what messages call the split, such as "train".
        """
        examples = Examples(split, self.has_questions(), self.get_wording())
        require_readable(chat, examples)
        if self.kind == "preferences" and chat.has_template:
            require(
                not any(item.get("continues_text") for item in split.all_items()),
                "These preferences are plain texts without a prompt, but this model's chat template needs "
                "one. Give --columns=question=NAME, or store the texts as conversations.",
            )
        return fit_to_limit(chat, examples, limit, title)

    def get_training_examples(self, setup: Setup) -> Examples:
        """Returns the examples that the `setup`'s stage trains on."""
        examples = self.get_examples(setup, "train")
        assert examples is not None
        return examples

    def get_longest_reference(self, setup: Setup) -> int:
        """Returns the number of tokens of the longest training reference.

        The `setup`'s run stores that number, since a prediction has no data.
        """

        def measure() -> bytes:
            tokens = measure_longest_reference(self.get_chat(setup), self.get_training_examples(setup))
            return str(tokens).encode()

        return int(setup.assets.get("longest_reference.txt", measure))

    def uses_cache(self, setup: Setup) -> bool:
        """Returns whether features are cached: that is asked for, and the `setup`'s model can take them."""
        return self.cache_features and self.get_fast_paths(setup).tower_once

    def make_encoder(self, setup: Setup, model: Any, name: str) -> Encoder:
        """Returns the function that gives the prompts of a split's examples.

        Args:
            setup: the stage's.
            model: gives the vision tower, if its features are to be cached first.
            name: that of the split.
        """
        examples = self.get_examples(setup, name)
        chat = self.get_chat(setup)
        assert examples is not None
        if not self.uses_cache(setup):
            return pixel_encoder(chat, examples.split.images)
        return setup.memoize(
            (self, "features", name, setup.stage.train_on, setup.stage.precision),
            lambda: feature_encoder(setup, self.get_base_model(setup), chat, model, examples, name),
        )
