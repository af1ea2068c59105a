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
_CACHED_CONTEXTS = 8  # The questions on one context follow each other.


class Piece(NamedTuple):
    """A token with its place in a text. For white space, the place is (0, 0).

    Attributes:
        token: its id.
        start: its first character.
        end: the character after its last.
    """

    token: int
    start: int
    end: int


@dataclass(frozen=True)
class Vocabulary:
    """A text encoder's tokenizer, with its special tokens. Their spelling in a text is only text.

    Attributes:
        words: gives the pieces of each word of a text.
        locate_pieces: gives the pieces of a text whose accents are composed, with their places in it.
        size: the number of tokens.
        ordinary: the tokens that aren't special.
        pad: the token that fills a short text up.
        cls: the token that starts a text.
        sep: the token that ends one.
        mask: the token that hides another.
        separators: how many `sep` stand between two texts. RoBERTa has two.
        second_segment: the token type of a second text. RoBERTa's is 0, like the first's.

    Example:
        >>> from purestep.data.text.tokenizer import train_tokenizer
        >>> vocabulary = Vocabulary.from_sentencepiece(train_tokenizer(["a red circle"], size=300))
        >>> len(vocabulary.words("A red circle."))
        3
    """

    words: Callable[[str], list[list[int]]]
    locate_pieces: Callable[[str], list[Piece]]
    size: int
    ordinary: Sequence[int]
    pad: int
    cls: int
    sep: int
    mask: int
    separators: int = 1
    second_segment: int = 1

    def pieces(self, text: str) -> list[int]:
        """Returns the tokens of `text`, without any special one."""
        return [piece for word in self.words(text) for piece in word]

    def sentence(self, text: str, max_length: int) -> list[int]:
        """Returns the tokens of `text` between `cls` and `sep`, cut to `max_length` in all."""
        return [self.cls, *self.pieces(text)[: max_length - 2], self.sep]

    @staticmethod
    def from_sentencepiece(model: bytes, rules: TextRules = UNICODE) -> "Vocabulary":
        """Returns the vocabulary of a `model` from `train_tokenizer`, whose texts followed these `rules`."""
        tokenizer = Tokenizer(model, rules)

        def encode(text: str) -> list[int]:
            return tokenizer.encode(rules.plain_words(text))[:-1]  # without END

        def split_words(text: str) -> list[list[int]]:
            words: list[list[int]] = []
            for piece in encode(text):
                if not words or tokenizer.spellings[piece].startswith(b" "):
                    words.append([])
                words[-1].append(piece)
            return words

        @lru_cache(_CACHED_CONTEXTS)
        def locate_pieces(text: str) -> list[Piece]:
            """Gives each piece the place of its whole word, since this tokenizer reads a changed text."""
            pieces = []
            for word in _WORD.finditer(text):
                kept = [
                    index
                    for index, character in enumerate(word[0], word.start())
                    if character.isalnum() or rules.plain_words(character)
                ]
                if kept:
                    pieces += [Piece(token, kept[0], kept[-1] + 1) for token in encode(word[0])]
            return pieces

        return Vocabulary(
            split_words, locate_pieces, len(tokenizer), range(SPECIALS, len(tokenizer)), PAD, START, END, MASK
        )

    @staticmethod
    def from_hugging_face(description: bytes, rules: TextRules = UNICODE) -> "Vocabulary":
        """Returns the vocabulary of a published tokenizer.

        Args:
            description: JSON with the "tokenizer", the ids of the `SPECIAL_ROLES`, and "separators".
            rules: the rules that prepare its texts.
        """
        import tokenizers

        fields = json.loads(description)
        tokenizer = tokenizers.Tokenizer.from_str(fields.pop("tokenizer"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        specials = {token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}

        def encode(text: str) -> Any:
            # The space makes a first word the same pieces as anywhere else.
            return tokenizer.encode(
                f" {text}".rstrip().encode(errors="replace").decode(), add_special_tokens=False
            )

        def split_words(text: str) -> list[list[int]]:
            encoding = encode(rules.compose_accents(text))
            pairs = groupby(zip(encoding.word_ids, encoding.ids, strict=True), key=lambda pair: pair[0])
            return [[piece for _, piece in word] for _, word in pairs]

        @lru_cache(_CACHED_CONTEXTS)
        def locate_pieces(text: str) -> list[Piece]:
            encoding = encode(text)
            pieces = []
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                start, end = max(0, start - 1), max(0, end - 1)  # without the added space
                covered = text[start:end]
                if covered.strip():
                    pieces.append(Piece(token, end - len(covered.lstrip()), start + len(covered.rstrip())))
                else:
                    pieces.append(Piece(token, 0, 0))
            return pieces

        size = tokenizer.get_vocab_size()
        ordinary = [token for token in range(size) if token not in specials]
        second_segment = tokenizer.encode("a", "a").type_ids[-1]
        return Vocabulary(split_words, locate_pieces, size, ordinary, second_segment=second_segment, **fields)
