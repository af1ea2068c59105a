"""Keeps text that spells one of a model's control tokens from becoming that token.

Before the chat template, such a spelling is broken by a private character. After it, a token of our own
stands in for the spelling while the text is tokenized, and the spelling's plain tokens then take its place.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from purestep.models.pretrained.prompts import Inputs, select_tokens

_BREAK, _STAND_IN = "\U000f0002", "<|purestep_text|>"


class ControlTokens:
    """`spellings` are those of the tokens that make turns and images. It adds a token to `tokenizer`."""

    def __init__(self, tokenizer: Any, spellings: Iterable[str]) -> None:
        tokenizer.add_tokens([_STAND_IN], special_tokens=True)
        self._tokenizer, self._stand_in = tokenizer, tokenizer.convert_tokens_to_ids(_STAND_IN)
        longest_first = sorted({*spellings, _STAND_IN}, key=lambda spelling: (-len(spelling), spelling))
        self.pattern = re.compile("|".join(map(re.escape, longest_first)))
        self._broken = re.compile("|".join(re.escape(_break(spelling)) for spelling in longest_first))

    def escape(self, value: Any) -> Any:
        """Returns a text, or a JSON value with texts, in which nothing spells a control token."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return self.pattern.sub(lambda match: _break(match[0]), value) if isinstance(value, str) else value

    def tokenize(self, text: str, tokenize: Callable[[str], Inputs]) -> Inputs:
        """Returns `tokenize(text)`, a batch of one, with plain tokens for what `escape` has broken."""
        spellings = [broken.replace(_BREAK, "") for broken in self._broken.findall(text)]
        inputs = tokenize(self._broken.sub(_STAND_IN, text))
        if not spellings:
            return inputs
        plain = map(self._plain_tokens, spellings)
        runs = [next(plain) if x == self._stand_in else [x] for x in inputs["input_ids"][0].tolist()]
        positions = torch.tensor([position for position, run in enumerate(runs) for _ in run])
        return select_tokens(inputs, positions) | {
            "input_ids": torch.tensor([[x for run in runs for x in run]])
        }

    def _plain_tokens(self, spelling: str) -> list[int]:
        def after_a_line_break(text: str) -> list[int]:
            # At the start of a text, some tokenizers add a space.
            start, whole = (self._tokenizer.encode(x, add_special_tokens=False) for x in ("\n", f"\n{text}"))
            return whole[len(start) :]

        return [*after_a_line_break(spelling[:1]), *after_a_line_break(spelling[1:])]


def _break(spelling: str) -> str:
    return spelling[0] + _BREAK + spelling[1:]
