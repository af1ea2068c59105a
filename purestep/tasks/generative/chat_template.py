"""Writes a conversation as text with a model's own chat template, and finds its turns in that text."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

from jinja2 import TemplateError

from purestep.data.formats.turns import Turn, count_images, is_trained, make_turn, text_of_turn
from purestep.scoring.answers import END_OF_THOUGHTS
from purestep.utils.errors import UserError, require

_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_MARKER = "purestepmarker"
_THOUGHT_MARKER = f"{_MARKER}thought"
_DATE = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")


class Conversation(NamedTuple):
    """A conversation between a user and the model.

    Attributes:
        turns: each has a "role", and a "content" that lists its texts and the places of its images.
        template: further arguments of the chat template, such as "tools".
    """

    turns: list[Turn]
    template: Mapping[str, Any] = {}

    def is_answered(self) -> bool:
        """Returns whether the last turn is the assistant's."""
        return self.turns[-1]["role"] == "assistant"

    def without_answer(self) -> "Conversation":
        """Returns the conversation without the assistant's last turn, if it ends with one."""
        return self._replace(turns=self.turns[:-1]) if self.is_answered() else self

    def make_outline(self) -> "Conversation":
        """Returns the conversation with a distinct marker for each text and for the last turn's thoughts."""
        turns = []
        for index, turn in enumerate(self.turns):
            text = _get_turn_marker(index) if text_of_turn(turn) else ""
            # By design, many templates keep only the last turn's thoughts.
            if index == len(self.turns) - 1 and is_trained(turn):
                turn = turn | {key: _THOUGHT_MARKER for key in _THOUGHT_KEYS if turn.get(key)}
                if END_OF_THOUGHTS in text_of_turn(turn):
                    text = f"<think>\n{_THOUGHT_MARKER}\n{END_OF_THOUGHTS}\n\n{text}"
            turns.append(turn | make_turn(turn["role"], text, count_images([turn])))
        return self._replace(turns=turns)


def _get_turn_marker(index: int) -> str:
    return f"{_MARKER}{index}."


def asks_for_date(processor: Any) -> bool:
    """Returns whether the `processor`'s chat template writes today's date, as Llama 3.2's does."""
    return "strftime_now" in str(processor.chat_template)


def fix_date_(processor: Any, day: date) -> None:
    """Makes the `processor`'s chat template, or each of several named ones, write that `day` for today."""

    def fix(template: str) -> str:
        return _DATE.sub(lambda call: json.dumps(day.strftime(call["format"])), template)

    if isinstance(processor.chat_template, str):
        processor.chat_template = fix(processor.chat_template)
    else:
        processor.chat_template = {name: fix(template) for name, template in processor.chat_template.items()}


@dataclass(frozen=True)
class Template:
    """A model's chat template, or the plain way to write a prompt for a model that has none.

    Attributes:
        processor: the model's processor or tokenizer.
        exists: whether the model has a template. If not, a conversation's text is its parts in a row.
        takes_images: whether the model reads images.
        placeholder: what stands for an image in a text that is written without a template.
    """

    processor: Any
    exists: bool
    takes_images: bool
    placeholder: str

    def make_messages(self, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        """Returns the `turns` as this model's template takes them: with parts, or with one text each."""
        messages = []
        for turn in turns:
            message = _without_key(turn, "loss")
            if not self.takes_images:
                message["content"] = text_of_turn(turn)
            messages.append(message)
        return messages

    def render(self, conversation: Conversation) -> str:
        """Returns the `conversation`'s text. If it is unanswered, that ends with the generation prompt."""
        if not self.exists:
            parts = (part for turn in conversation.turns for part in turn["content"])
            return "".join(part.get("text", self.placeholder) for part in parts)
        try:
            return self.processor.apply_chat_template(
                self.make_messages(conversation.turns),
                add_generation_prompt=not conversation.is_answered(),
                tokenize=False,
                **conversation.template,
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"this model's chat template refuses it: {str(error).rstrip('.')}.") from None

    def require_nothing_dropped(self, conversation: Conversation) -> None:
        """Raises if the text would say less than the `conversation` does. Only its outline matters."""
        outline = conversation.make_outline()
        turns = outline.turns
        text = self.render(outline)
        for index, turn in enumerate(turns):
            require(
                not text_of_turn(turn) or _get_turn_marker(index) in text,
                f"this model's chat template drops its {turn['role']} turn.",
            )
            if "tool_calls" in turn:
                without_calls = [*turns[:index], _without_key(turn, "tool_calls"), *turns[index + 1 :]]
                self._require_other_text(outline._replace(turns=without_calls), text, "tool calls")
        if "tools" in outline.template:
            without_tools = outline._replace(template=_without_key(outline.template, "tools"))
            self._require_other_text(without_tools, text, "tools")
        require(
            _THOUGHT_MARKER in text or _THOUGHT_MARKER not in str(turns[-1]),
            "this model's chat template drops the thoughts of its last answer. Remove them, or give the "
            "model's folder a chat_template.jinja that keeps them.",
        )

    def _require_other_text(self, reduced: Conversation, text: str, removed: str) -> None:
        """Raises if the conversation has the same `text` also when it is `reduced` by what was `removed`."""
        other_text = None
        with suppress(UserError):  # A template that insists on something doesn't drop it.
            other_text = self.render(reduced)
        require(other_text != text, f"this model's chat template drops its {removed}.")

    def find_text_around_answer(self, asking: Conversation, prompt: str) -> tuple[str, str]:
        """Returns what the template writes between a prompt and its answer, and what after the answer.

        Args:
            asking: an unanswered conversation.
            prompt: its rendered text.
        """
        if not self.exists:
            return "", ""
        marker = _make_unused_marker(asking)
        answered = asking._replace(turns=[*asking.turns, make_turn("assistant", marker)])
        before, _, after = self.render(answered).partition(marker)
        lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
        return lead, after

    def find_turn(
        self, conversation: Conversation, index: int, text: str, ends: re.Pattern[str]
    ) -> tuple[int, int, bool]:
        """Returns where an assistant's turn starts and stops in the text, and whether an end token closes it.

        Few templates mark these turns, so a marker is put in the turn's place to see what stands around it.

        Args:
            conversation: the whole conversation.
            index: that of the turn.
            text: the rendered conversation, in which only the template has spelled any end token.
            ends: finds the spellings of the end tokens.
        """
        turns = conversation.turns
        marker = _make_unused_marker(conversation)
        later = turns[index + 1 :]
        calls_tools = "tool_calls" in turns[index]
        if calls_tools:
            while later and later[0]["role"] != "user":
                later = later[1:]  # A template may refuse the result of a call that is gone.
        marked = [*turns[:index], make_turn("assistant", marker), *later]
        before, _, after = self.render(conversation._replace(turns=marked)).partition(marker)
        start = count_common_prefix(before, text)
        require(
            not ends.search(before, start),
            "this model's chat template writes its earlier turns in a way that depends on a later answer.",
        )
        stop = max(start, len(text) - count_common_prefix(after[::-1], text[::-1]))
        if index > 0 and turns[index - 1]["role"] != "assistant":
            # All that follows the generation prompt is the model's to say, such as a space or empty thoughts.
            asking = self.render(conversation._replace(turns=turns[:index]))
            if text.startswith(asking):
                start = len(asking)
        if calls_tools:
            return start, self._find_end_of_call(conversation, index, text, ends.search(text, start)), True
        closing = ends.search(text, stop)
        if closing and not text[stop : closing.start()].strip():
            return start, closing.end(), True
        return start, stop, False

    def _find_end_of_call(
        self, conversation: Conversation, index: int, text: str, closing: re.Match[str] | None
    ) -> int:
        """Returns the end of the `closing` token, and raises if the next turn's text comes before that."""
        turns = list(conversation.turns)
        start_of_next = len(text)
        if index + 1 < len(turns):
            turns[index + 1] = turns[index + 1] | make_turn(turns[index + 1]["role"], _MARKER)
            start_of_next = count_common_prefix(self.render(conversation._replace(turns=turns)), text)
        if not closing or closing.end() > start_of_next:
            raise UserError("this model's chat template ends a tool call with none of its end tokens.")
        return closing.end()


def _without_key(mapping: Mapping[str, Any], unwanted: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != unwanted}


def _make_unused_marker(conversation: Conversation) -> str:
    """Returns a word that the conversation doesn't hold."""
    return _MARKER + "x" * (1 + str(conversation).count("x"))


def count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the start that the `first` and the `second` sequence share."""
    for index, (in_first, in_second) in enumerate(zip(first, second, strict=False)):
        if in_first != in_second:
            return index
    return min(len(first), len(second))
