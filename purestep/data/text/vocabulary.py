"""The tokens of a text encoder: a Hugging Face tokenizer's, or those of one that the run has trained."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import regex

from purestep.data.text.tokenizer import END, MASK, PAD, SPECIALS, START, Tokenizer
from purestep.utils.words import UNICODE, TextRules

SPECIAL_ROLES = ("pad", "cls", "sep", "mask")

# A character of Chinese or Japanese, or else what stands between spaces and dashes.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[^\s\u2013\u2014{_UNSPACED}]+")
# The questions on one context follow each other.
_remembering = lru_cache(maxsize=8)


class Piece(NamedTuple):
    """A token, its first character in a text and the one after its last. For white space they are (0, 0)."""

    token: int
    start: int
    end: int


@dataclass(frozen=True)
class Vocabulary:
    """`words(text)` gives the pieces of each word. A special token's spelling in a text is only text.

    `located(text)` gives the pieces of a text whose accents are composed, with their places in it.
    """

    words: Callable[[str], list[list[int]]]
    located: Callable[[str], list[Piece]]
    size: int
    ordinary: Sequence[int]
    pad: int
    cls: int
    sep: int
    mask: int
    separators: int = 1  # between two texts. RoBERTa has two.
    second_segment: int = 1  # the token type of a second text. RoBERTa's is 0, like the first's.

    def pieces(self, text: str) -> list[int]:
        return [piece for word in self.words(text) for piece in word]

    def sentence(self, text: str, max_length: int) -> list[int]:
        return [self.cls, *self.pieces(text)[: max_length - 2], self.sep]

    @staticmethod
    def trained(model: bytes, rules: TextRules = UNICODE) -> "Vocabulary":
        tokenizer = Tokenizer(model, rules)

        def words(text: str) -> list[list[int]]:
            found: list[list[int]] = []
            for piece in tokenizer.encode(rules.plain(text))[:-1]:
                if not found or tokenizer.spellings[piece].startswith(b" "):
                    found.append([])
                found[-1].append(piece)
            return found

        @_remembering
        def located(text: str) -> list[Piece]:
            """This tokenizer reads a changed text, so each piece gets the place of its whole word."""
            found = []
            for word in _WORD.finditer(text):
                kept = [n for n, x in enumerate(word[0], word.start()) if x.isalnum() or rules.plain(x)]
                tokens = tokenizer.encode(rules.plain(word[0]))[:-1] if kept else []
                found += [Piece(token, kept[0], kept[-1] + 1) for token in tokens]
            return found

        return Vocabulary(
            words, located, len(tokenizer), range(SPECIALS, len(tokenizer)), PAD, START, END, MASK
        )

    @staticmethod
    def published(description: bytes, rules: TextRules = UNICODE) -> "Vocabulary":
        """From JSON with the "tokenizer", the ids of the `SPECIAL_ROLES`, and "separators"."""
        import tokenizers

        fields = json.loads(description)
        tokenizer = tokenizers.Tokenizer.from_str(fields.pop("tokenizer"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        specials = {token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}

        def encoded(text: str) -> Any:
            # The space makes a first word the same pieces as anywhere else.
            return tokenizer.encode(
                f" {text}".rstrip().encode(errors="replace").decode(), add_special_tokens=False
            )

        def words(text: str) -> list[list[int]]:
            encoding = encoded(rules.composed(text))
            pairs = groupby(zip(encoding.word_ids, encoding.ids, strict=True), key=lambda pair: pair[0])
            return [[piece for _, piece in word] for _, word in pairs]

        @_remembering
        def located(text: str) -> list[Piece]:
            encoding, found = encoded(text), []
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                start, end = max(0, start - 1), max(0, end - 1)  # without the added space
                own = text[start:end]
                place = (end - len(own.lstrip()), start + len(own.rstrip())) if own.strip() else (0, 0)
                found.append(Piece(token, *place))
            return found

        size = tokenizer.get_vocab_size()
        ordinary = [token for token in range(size) if token not in specials]
        second_segment = tokenizer.encode("a", "a").type_ids[-1]
        return Vocabulary(words, located, size, ordinary, second_segment=second_segment, **fields)
