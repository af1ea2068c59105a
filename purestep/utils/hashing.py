"""Hashes bytes, texts and files. No other module chooses a hash function.

purestep has two kinds of hash. A *digest* is a SHA-256 in hex. It tells whether two things are the same, so
it names data, weights and the cache's entries. A *checksum* is a CRC-32. It is several times as fast, and
only tells whether something was damaged or has changed by accident.

Run folders store both, so the value that a function gives here must never change.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable
from pathlib import Path

Bytes = bytes | bytearray | memoryview


def hash_bytes(content: Bytes, digits: int = 64) -> str:
    """Returns the first `digits` hex digits of the content's SHA-256.

    Example:
        >>> hash_bytes(b"abc", digits=8)
        'ba7816bf'
    """
    return hashlib.sha256(content).hexdigest()[:digits]


def hash_parts(parts: Iterable[Bytes], digits: int = 64) -> str:
    """Returns `hash_bytes` of the parts joined together, without holding all of them in memory."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:digits]


def hash_text(text: str, digits: int = 64) -> str:
    """Returns `hash_bytes` of the text in UTF-8. It takes any text, also a file name that isn't Unicode."""
    return hash_bytes(text.encode(errors="surrogatepass"), digits)


def hash_json(value: object, digits: int = 64) -> str:
    """Returns `hash_text` of the value as JSON. The order of a dictionary's keys doesn't count."""
    return hash_text(json.dumps(value, sort_keys=True), digits)


def hash_file(path: Path) -> str:
    """Reads a file, and returns the SHA-256 of its content in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def crc32(content: Bytes, previous: int = 0) -> int:
    """Returns the content's CRC-32. With the `previous` one of what came before, it is that of both."""
    return zlib.crc32(content, previous)
