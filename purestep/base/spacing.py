"""The rules for text of `Experiment.data_version` 1. Stored runs' bits depend on them, so they never change.

They know two kinds of script: those with spaces, and Chinese and Japanese, whose characters count as words.
"""

import re
import unicodedata

from purestep.base.words import UNICODE, TextRules

_CHARACTER = "[\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
_PUNCTUATION = "\u3001\u3002\u3008-\u3011\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f"
_UNSPACED = re.compile(f"({_CHARACTER})|[{_PUNCTUATION}]")
_BETWEEN = re.compile(f"(?<={_CHARACTER}) (?={_CHARACTER})")
_EDGES = ".,;:!?\"'`()[]{}-\u2013\u2014\u2026\u2018\u2019\u201c\u201d\u00ab\u00bb\u00bf\u00a1"


def spaced(text: str) -> str:
    """With spaces around each such character, and in place of their punctuation."""
    return text if text.isascii() else _UNSPACED.sub(r" \1 ", text)


def unspaced(text: str) -> str:
    return _BETWEEN.sub("", text)


def words_with_marks(chunk: str) -> list[str] | None:
    """What caption scores make of a run of characters that has marks, in place of the Treebank's tokens."""
    if not any(unicodedata.category(x) in ("Mn", "Mc") for x in chunk):
        return None
    return "".join(" " if unicodedata.category(x)[0] == "P" else x for x in chunk.lower()).split()


class _FirstRules(TextRules):
    composed = canonical = folded = unpunctuated = staticmethod(str)  # type: ignore[assignment]
    lower, joined = staticmethod(str.lower), staticmethod(unspaced)  # type: ignore[assignment]

    def without_full_stop(self, text: str) -> str:
        return text.rstrip(".")

    def cut(self, text: str) -> str:
        return spaced(unicodedata.normalize("NFC", text))

    def plain(self, text: str) -> str:
        words = self.cut(text).encode(errors="replace").decode().lower().split()
        return " ".join(filter(None, (word.strip(_EDGES) for word in words)))

    compared = plain

    def runs_on(self, plain: str) -> bool:
        return False

    def question_words(self, text: str) -> list[str]:
        return re.findall(r"'?[^\W_]+", self.plain(text))


_BY_VERSION = {1: _FirstRules(), 2: UNICODE}


def text_rules(data_version: int) -> TextRules:
    return _BY_VERSION[data_version]
