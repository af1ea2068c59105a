"""Finds the conversations that are longer than the model takes, and refuses, cuts or leaves out each."""

import heapq
import json
import logging
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from PIL import Image

from purestep.data.formats.turns import make_turn
from purestep.data.images.loading import Images
from purestep.models.pretrained.prompts import Prompt, select_tokens
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.chat_template import Conversation
from purestep.tasks.generative.examples import Example, Examples, open_images
from purestep.utils.errors import UserError, listed, require, some

log = logging.getLogger("purestep")

TOO_LONG = ("refuse", "cut", "leave_out")
_REMEDY = "Bind Vlm.too_long='cut' or 'leave_out', or give the images fewer tokens with Vlm.image_options."
_TEMPLATE_TOKENS = 512  # It is more than a template adds, apart from what the bytes of a turn's keys cover.
_MEASURED_REFERENCES = 1000


@dataclass(frozen=True)
class Limit:
    """The most `tokens` that a conversation may have, if any, and what to do with a longer one.

    If it `is_ceiling`, the model has positions for more.
    """

    tokens: int | None
    too_long: str
    is_ceiling: bool = False

    def remedy(self) -> str:
        if self.is_ceiling:
            return f"{_REMEDY} If the memory suffices, raise Vlm.ceiling."
        return _REMEDY

    def apply(
        self, example: Example, prompt: Prompt, answers: list[list[int]]
    ) -> tuple[Prompt, list[list[int]]]:
        """Returns the prompt and its answers within the limit, or raises if the user hasn't chosen to cut."""
        length = _length(prompt, answers)
        if self.tokens is None or length <= self.tokens:
            return prompt, answers
        require(
            self.too_long == "cut",
            f"{example.name} has {length:,} tokens, and the limit is {self.tokens:,}. {self.remedy()}",
        )
        is_inside = prompt.places + 1 < self.tokens
        inputs = select_tokens(prompt.inputs, slice(self.tokens))
        prompt = prompt._replace(
            inputs=inputs, places=prompt.places[is_inside], targets=prompt.targets[is_inside]
        )
        return prompt, [answer[: self.tokens - len(prompt.tokens())] for answer in answers]


def _length(prompt: Prompt, answers: list[list[int]]) -> int:
    return len(prompt.tokens()) + max(map(len, answers), default=0)


def fit_to_limit(chat: Chat, examples: Examples, limit: Limit, title: str) -> Examples:
    """Returns the examples without those that are left out, and with fewer turns where they are cut."""
    if limit.tokens is None:
        return examples
    lengths, turn_counts, left_out = {}, {}, []
    image_bound = cache(lambda: _most_image_tokens(chat))
    for index, example in enumerate(examples):
        # No token is shorter than a byte, so only the long examples have to be encoded.
        texts = json.dumps(
            [example.conversation, max(example.references, key=len, default="")], ensure_ascii=False
        )
        bound = len(texts.encode(errors="replace")) + _TEMPLATE_TOKENS
        if example.images:
            bound += len(example.images) * image_bound()
        if bound <= limit.tokens:
            continue
        if (length := _measure(chat, examples.split.images, example)) <= limit.tokens:
            continue
        lengths[example.name] = length
        count = (
            _turns_that_fit(chat, examples.split.images, example, limit.tokens)
            if limit.too_long == "cut"
            else 0
        )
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
        names = listed([f"{name} has {length:,}." for name, length in lengths.items()])
        raise UserError(f"{problem}:{names}\n{limit.remedy()}")
    require(len(left_out) < len(examples), f"{problem}, and none of them leaves room for an answer.")
    log.info(
        f"{problem}: {some(list(lengths))}. {len(lengths) - len(left_out):,} are cut, and "
        f"{len(left_out):,} are left out."
    )
    return replace(examples, kept=np.delete(np.arange(len(examples)), left_out), turn_counts=turn_counts)


def _measure(chat: Chat, images: Images, example: Example) -> int:
    """Returns the example's tokens. An unanswered one needs room for one more at least."""
    with example.named_in_errors():
        prompt = chat.encode_with(example.conversation, open_images(images, example))
        answers = chat.encode_answers(example.conversation, example.separate_answers())
    return _length(prompt, answers) + (not answers and not example.conversation.is_answered())


def _turns_that_fit(chat: Chat, images: Images, example: Example, limit: int) -> int:
    """Returns the number of turns up to the last answer that starts within the limit, or 0."""
    turns = example.conversation.turns
    answered = [index + 1 for index, turn in enumerate(turns[:-1]) if turn["role"] == "assistant"]
    for count in (len(turns), *reversed(answered)):
        start = example.first_turns(count)
        asking = start._replace(conversation=start.conversation.unanswered(), references=[])
        if _measure(chat, images, asking) <= limit:
            return count
    return 0


def _most_image_tokens(chat: Chat) -> int:
    """Returns how many tokens an image of up to 4096 x 4096 pixels may take."""
    asking = Conversation([make_turn("user", "?", 1)])
    small, wide, large = (
        len(chat.encode_with(asking, [Image.new("RGB", size, "grey")]).tokens())
        for size in ((1024, 1024), (2048, 512), (2048, 2048))
    )
    return max(wide, 4 * large if large > small else small)


def longest_reference(chat: Chat, examples: Examples) -> int:
    """Returns the tokens of the longest reference with its end token, or 0 if there is none."""
    references = (text for example in examples for text in example.references)
    longest = heapq.nlargest(
        _MEASURED_REFERENCES, references, key=lambda text: len(text.encode(errors="replace"))
    )
    return max(map(len, chat.encode_answers(Conversation([make_turn("user", "?")]), longest)), default=0)
