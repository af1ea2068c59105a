"""Keeps text that spells one of a model's control tokens from becoming that token.

Before the chat template, such a spelling is broken by a private character. After it, a token of our own
stands in for the spelling while the text is tokenized, and the spelling's plain tokens then take its place.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from purestep.models.pretrained.prompts import Inputs, select_tokens

_BREAK = "\U000f0002"
_STAND_IN = "<|purestep_text|>"


class ControlTokens:
    """The tokens with which one model makes turns and images, and the means to spell them as plain text.

    Args:
        tokenizer: the model's. It gets one further token, the stand-in.
        spellings: those of the control tokens.

    Attributes:
        pattern: finds any of the spellings.
    """

    def __init__(self, tokenizer: Any, spellings: Iterable[str]) -> None:
        tokenizer.add_tokens([_STAND_IN], special_tokens=True)
        self._tokenizer = tokenizer
        self._stand_in = tokenizer.convert_tokens_to_ids(_STAND_IN)
        longest_first = sorted({*spellings, _STAND_IN}, key=lambda spelling: (-len(spelling), spelling))
        self.pattern = re.compile("|".join(map(re.escape, longest_first)))
        self._broken = re.compile("|".join(re.escape(_break(spelling)) for spelling in longest_first))

    def escape(self, value: Any) -> Any:
        """Returns a copy of the `value`, a text or any JSON, in which nothing spells a control token."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, str):
            return self.pattern.sub(lambda match: _break(match[0]), value)
        return value

    def tokenize(self, text: str, tokenize: Callable[[str], Inputs]) -> Inputs:
        """Returns `tokenize(text)`, a batch of one, with plain tokens for what `escape` has broken."""
        spellings = [broken.replace(_BREAK, "") for broken in self._broken.findall(text)]
        inputs = tokenize(self._broken.sub(_STAND_IN, text))
        if not spellings:
            return inputs
        replacements = map(self._tokenize_as_plain_text, spellings)
        tokens: list[int] = []
        positions: list[int] = []  # for each of those, the token whose masks and types it takes
        for position, token in enumerate(inputs["input_ids"][0].tolist()):
            replacement = next(replacements) if token == self._stand_in else [token]
            tokens += replacement
            positions += [position] * len(replacement)
        return select_tokens(inputs, torch.tensor(positions)) | {"input_ids": torch.tensor([tokens])}

    def _tokenize_as_plain_text(self, spelling: str) -> list[int]:
        """Returns the tokens of the spelling's first character and of its rest, so no control token."""

        def tokenize_within_text(text: str) -> list[int]:
            # At the start of a text, some tokenizers add a space.
            start = self._tokenizer.encode("\n", add_special_tokens=False)
            return self._tokenizer.encode(f"\n{text}", add_special_tokens=False)[len(start) :]

        return [*tokenize_within_text(spelling[:1]), *tokenize_within_text(spelling[1:])]


def _break(spelling: str) -> str:
    return spelling[0] + _BREAK + spelling[1:]
