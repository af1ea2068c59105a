"""Finds the conversations that are longer than the model takes, and refuses, cuts or leaves out each."""

import heapq
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from purestep.data.formats.turns import make_turn
from purestep.data.images.image_files import Images
from purestep.models.pretrained.prompts import Prompt, select_tokens
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.chat_template import Conversation
from purestep.tasks.generative.examples import Example, Examples, open_images
from purestep.utils.errors import UserError, join_some, list_some, require

log = logging.getLogger("purestep")

TOO_LONG = ("refuse", "cut", "leave_out")
_REMEDY = "Bind Vlm.too_long='cut' or 'leave_out', or give the images fewer tokens with Vlm.image_options."
_TEMPLATE_TOKENS = 512  # It is more than a template adds, apart from what the bytes of a turn's keys cover.
_MEASURED_REFERENCES = 1000  # Only so many of the references with the most bytes are tokenized.


@dataclass(frozen=True)
class TokenLimit:
    """The greatest length of a conversation, and what happens to a longer one.

    Attributes:
        tokens: the most that a conversation may have, or None for no limit.
        too_long: "refuse", "cut" or "leave_out".
        is_ceiling: whether the limit is `Vlm.ceiling`, and the model has positions for more.
    """

    tokens: int | None
    too_long: str
    is_ceiling: bool = False

    def describe_remedy(self) -> str:
        """Returns the advice for a user whose conversation is refused."""
        if self.is_ceiling:
            return f"{_REMEDY} If the memory suffices, raise Vlm.ceiling."
        return _REMEDY

    def apply(
        self, example: Example, prompt: Prompt, answers: list[list[int]]
    ) -> tuple[Prompt, list[list[int]]]:
        """Returns a prompt and its answers within the limit.

        Args:
            example: gives the name for an error.
            prompt: the example's encoded conversation.
            answers: the tokens of each of its separate answers.

        Raises:
            UserError: if they are too long, and the user hasn't chosen to cut them.
        """
        length = _count_tokens(prompt, answers)
        if self.tokens is None or length <= self.tokens:
            return prompt, answers
        require(
            self.too_long == "cut",
            f"{example.name} has {length:,} tokens, and the limit is {self.tokens:,}. "
            f"{self.describe_remedy()}",
        )
        is_inside = prompt.places + 1 < self.tokens
        inputs = select_tokens(prompt.inputs, slice(self.tokens))
        prompt = prompt._replace(
            inputs=inputs, places=prompt.places[is_inside], targets=prompt.targets[is_inside]
        )
        return prompt, [answer[: self.tokens - len(prompt.tokens())] for answer in answers]


def _count_tokens(prompt: Prompt, answers: list[list[int]]) -> int:
    return len(prompt.tokens()) + max(map(len, answers), default=0)


def fit_to_limit(chat: Chat, examples: Examples, limit: TokenLimit, title: str) -> Examples:
    """Returns the examples without those that are left out, and with fewer turns where they are cut.

    Args:
        chat: the model's way to write a conversation.
        examples: all of a split.
        limit: says what is too long, and what happens to it.
        title: what messages call the split, such as "train".

    Raises:
        UserError: if any example is too long and the limit refuses it, or if none is left.
    """
    if limit.tokens is None:
        return examples
    lengths: dict[str, int] = {}  # of the examples that are too long, by name
    turn_counts: dict[int, int] = {}
    left_out: list[int] = []
    for index, example, length in _find_too_long(chat, examples, limit.tokens):
        lengths[example.name] = length
        count = 0
        if limit.too_long == "cut":
            count = _count_turns_that_fit(chat, examples.split.images, example, limit.tokens)
        if not count:
            left_out.append(index)
        elif count < len(example.conversation.turns):
            turn_counts[index] = count
    if not lengths:
        return examples

    problem = (
        f"{len(lengths):,} of the {len(examples):,} {title} examples are longer than {limit.tokens:,} tokens"
    )
    if limit.too_long == "refuse":
        names = list_some([f"{name} has {length:,}." for name, length in lengths.items()])
        raise UserError(f"{problem}:{names}\n{limit.describe_remedy()}")
    require(len(left_out) < len(examples), f"{problem}, and none of them leaves room for an answer.")
    log.info(
        f"{problem}: {join_some(list(lengths))}. {len(lengths) - len(left_out):,} are cut, and "
        f"{len(left_out):,} are left out."
    )
    return replace(examples, kept=np.delete(np.arange(len(examples)), left_out), turn_counts=turn_counts)


def _find_too_long(chat: Chat, examples: Examples, limit: int) -> Iterator[tuple[int, Example, int]]:
    """Yields the index, the example and its number of tokens, for each example that has more than `limit`."""
    most_per_image = None
    for index, example in enumerate(examples):
        # No token is shorter than a byte, so only the long examples have to be encoded.
        longest_reference = max(example.references + example.rejected, key=len, default="")
        texts = json.dumps([example.conversation, longest_reference], ensure_ascii=False)
        bound = len(texts.encode(errors="replace")) + _TEMPLATE_TOKENS
        if example.images:
            if most_per_image is None:
                most_per_image = _estimate_most_image_tokens(chat)
            bound += len(example.images) * most_per_image
        if bound > limit:
            length = _measure_example(chat, examples.split.images, example)
            if length > limit:
                yield index, example, length


def _measure_example(chat: Chat, images: Images, example: Example) -> int:
    """Returns the example's number of tokens."""
    with example.name_in_errors():
        prompt = chat.encode_with(example.conversation, open_images(images, example))
        if example.rejected:
            answers = chat.encode_pair(example.conversation, example.references + example.rejected)
        else:
            answers = chat.encode_answers(example.conversation, example.list_separate_answers())
    if not answers and not example.conversation.is_answered():
        return len(prompt.tokens()) + 1  # The model's own answer needs room for one token at least.
    return _count_tokens(prompt, answers)


def _count_turns_that_fit(chat: Chat, images: Images, example: Example, limit: int) -> int:
    """Returns the number of turns up to the last answer that starts within the limit, or 0."""
    turns = example.conversation.turns
    after_answers = [index + 1 for index, turn in enumerate(turns[:-1]) if turn["role"] == "assistant"]
    if example.rejected:  # A pair's answers belong to its last turn.
        after_answers = []
    for count in (len(turns), *reversed(after_answers)):
        if _measure_example(chat, images, example.keep_first_turns(count).without_answers()) <= limit:
            return count
    return 0


def _estimate_most_image_tokens(chat: Chat) -> int:
    """Returns how many tokens an image of up to 4096 x 4096 pixels may take."""
    asking = Conversation([make_turn("user", "?", 1)])
    small, wide, large = (
        len(chat.encode_with(asking, [Image.new("RGB", size, "grey")]).tokens())
        for size in ((1024, 1024), (2048, 512), (2048, 2048))
    )
    return max(wide, 4 * large if large > small else small)


def measure_longest_reference(chat: Chat, examples: Examples) -> int:
    """Returns how many of the `chat`'s tokens the `examples`' longest reference has with its end, or 0."""
    references = (text for example in examples for text in example.references)
    longest = heapq.nlargest(
        _MEASURED_REFERENCES, references, key=lambda text: len(text.encode(errors="replace"))
    )
    return max(map(len, chat.encode_answers(Conversation([make_turn("user", "?")]), longest)), default=0)
