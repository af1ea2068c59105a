"""Replaces text that may be a secret, such as a service's key, with its digest."""

import hashlib
import re

_STRING_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_DIGEST = re.compile(r"'sha256:[0-9a-f]{12}'")


def hide_text(source: str) -> str:
    """Returns `source`, such as a value's `repr`, with a digest in place of each quoted text.

    Equal texts get equal digests, so values can still be compared. A digest or an empty text stays as it is.
    """

    def hide(match: re.Match[str]) -> str:
        literal = match[0]
        if len(literal) == 2 or _DIGEST.fullmatch(literal):
            return literal
        return f"'sha256:{hashlib.sha256(literal.encode(errors='replace')).hexdigest()[:12]}'"

    return _STRING_LITERAL.sub(hide, source)


def has_hidden_text(source: str) -> bool:
    """Returns whether `hide_text` has put a digest into `source`."""
    return bool(_DIGEST.search(source))


def find_quoted_texts(source: str) -> list[str]:
    """Returns each quoted text in `source`, with its quotes."""
    return _STRING_LITERAL.findall(source)
