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
_DATE = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")


class Conversation(NamedTuple):
    turns: list[Turn]
    template: Mapping[str, Any] = {}  # further arguments of the chat template, such as "tools"

    def is_answered(self) -> bool:
        return self.turns[-1]["role"] == "assistant"

    def unanswered(self) -> "Conversation":
        """Returns it without the assistant's last turn, if it ends with one."""
        return self._replace(turns=self.turns[:-1]) if self.is_answered() else self

    def outline(self) -> "Conversation":
        """Returns it with a marker of its own in the place of each text, and of the last turn's thoughts."""
        turns = []
        for index, turn in enumerate(self.turns):
            text = f"{_MARKER}{index}." if text_of_turn(turn) else ""
            thoughts = [key for key in _THOUGHT_KEYS if turn.get(key)]
            # By design, many templates keep only the last turn's thoughts.
            if index == len(self.turns) - 1 and is_trained(turn):
                turn = turn | dict.fromkeys(thoughts, f"{_MARKER}thought")
                if END_OF_THOUGHTS in text_of_turn(turn):
                    text = f"<think>\n{_MARKER}thought\n{END_OF_THOUGHTS}\n\n{text}"
            turns.append(turn | make_turn(turn["role"], text, count_images([turn])))
        return self._replace(turns=turns)


def asks_for_date(processor: Any) -> bool:
    """Returns whether the chat template writes today's date, as Llama 3.2's does."""
    return "strftime_now" in str(processor.chat_template)


def fix_date_(processor: Any, day: date) -> None:
    """Makes the chat template, or each of several named ones, write that day in the place of today."""

    def fix(template: str) -> str:
        return _DATE.sub(lambda call: json.dumps(day.strftime(call["format"])), template)

    templates = processor.chat_template
    is_one = isinstance(templates, str)
    processor.chat_template = fix(templates) if is_one else {name: fix(x) for name, x in templates.items()}


@dataclass(frozen=True)
class Template:
    """The chat template of a `processor`, or of a tokenizer.

    If the model has none, a conversation's text is its prompt, with the `placeholder` for each image.
    """

    processor: Any
    exists: bool
    takes_images: bool
    placeholder: str

    def messages(self, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        """Returns the turns as this model's template takes them: with parts, or with one text each."""
        return [
            {key: value for key, value in turn.items() if key != "loss"}
            | {"content": turn["content"] if self.takes_images else text_of_turn(turn)}
            for turn in turns
        ]

    def render(self, conversation: Conversation) -> str:
        """Returns the template's text. An unanswered conversation's ends with the generation prompt."""
        if not self.exists:
            parts = (part for turn in conversation.turns for part in turn["content"])
            return "".join(part.get("text", self.placeholder) for part in parts)
        try:
            return self.processor.apply_chat_template(
                self.messages(conversation.turns),
                add_generation_prompt=not conversation.is_answered(),
                tokenize=False,
                **conversation.template,
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"this model's chat template refuses it: {str(error).rstrip('.')}.") from None

    def require_whole(self, conversation: Conversation) -> None:
        """Raises if the text would say less than the conversation does. Only its outline matters."""
        outline = conversation.outline()
        turns, text = outline.turns, self.render(outline)
        for index, turn in enumerate(turns):
            require(
                not text_of_turn(turn) or f"{_MARKER}{index}." in text,
                f"this model's chat template drops its {turn['role']} turn.",
            )
            if "tool_calls" in turn:
                silent = {key: value for key, value in turn.items() if key != "tool_calls"}
                without_calls = [*turns[:index], silent, *turns[index + 1 :]]
                self._require_other_text(outline._replace(turns=without_calls), text, "tool calls")
        if "tools" in outline.template:
            others = {name: value for name, value in outline.template.items() if name != "tools"}
            self._require_other_text(outline._replace(template=others), text, "tools")
        require(
            f"{_MARKER}thought" in text or f"{_MARKER}thought" not in str(turns[-1]),
            "this model's chat template drops the thoughts of its last answer. Remove them, or give the "
            "model's folder a chat_template.jinja that keeps them.",
        )

    def _require_other_text(self, lessened: Conversation, text: str, what: str) -> None:
        other_text = None
        with suppress(UserError):  # A template that insists on them doesn't drop them.
            other_text = self.render(lessened)
        require(other_text != text, f"this model's chat template drops its {what}.")

    def surround_answer(self, asking: Conversation, prompt: str) -> tuple[str, str]:
        """Returns the text between the rendered `prompt` of `asking` and an answer, and after the answer."""
        if not self.exists:
            return "", ""
        marker = _marker_for(asking)
        answered = asking._replace(turns=[*asking.turns, make_turn("assistant", marker)])
        before, _, after = self.render(answered).partition(marker)
        return before.removeprefix(prompt) if before.startswith(prompt) else "", after

    def find_turn(
        self, conversation: Conversation, index: int, text: str, ends: re.Pattern[str]
    ) -> tuple[int, int, bool]:
        """Returns where an assistant's turn starts and stops in the text, and whether an end token closes it.

        Few templates mark these turns, so a marker is put in its place to see what stands around it.

        Args:
            text: the rendered conversation, in which only the template has spelled any of the `ends`.
        """
        turns, marker = conversation.turns, _marker_for(conversation)
        later = turns[index + 1 :]
        calls_tools = "tool_calls" in turns[index]
        while calls_tools and later and later[0]["role"] != "user":
            later = later[1:]  # A template may refuse the result of a call that is gone.
        marked = [*turns[:index], make_turn("assistant", marker), *later]
        before, _, after = self.render(conversation._replace(turns=marked)).partition(marker)
        start = count_shared(before, text)
        require(
            not ends.search(before, start),
            "this model's chat template writes its earlier turns in a way that depends on a later answer.",
        )
        stop = max(start, len(text) - count_shared(after[::-1], text[::-1]))
        if index and turns[index - 1]["role"] != "assistant":
            # All that follows the generation prompt is the model's to say, such as a space or empty thoughts.
            asking = self.render(conversation._replace(turns=turns[:index]))
            start = len(asking) if text.startswith(asking) else start
        if calls_tools:
            return start, self._find_end_of_call(conversation, index, text, ends.search(text, start)), True
        closing = ends.search(text, stop)
        if closing and not text[stop : closing.start()].strip():
            return start, closing.end(), True
        return start, stop, False

    def _find_end_of_call(
        self, conversation: Conversation, index: int, text: str, closing: re.Match[str] | None
    ) -> int:
        """Returns the end of the `closing` token, unless the next turn's text comes before that."""
        turns, next_text = list(conversation.turns), len(text)
        if index + 1 < len(turns):
            turns[index + 1] = turns[index + 1] | make_turn(turns[index + 1]["role"], _MARKER)
            next_text = count_shared(self.render(conversation._replace(turns=turns)), text)
        if not closing or closing.end() > next_text:
            raise UserError("this model's chat template ends a tool call with none of its end tokens.")
        return closing.end()


def _marker_for(conversation: Conversation) -> str:
    """Returns a word that the conversation doesn't hold."""
    return _MARKER + "x" * (1 + str(conversation).count("x"))


def count_shared(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the start that both have."""
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
