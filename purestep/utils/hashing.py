"""Hashes bytes, texts and files. Apart from the random keys, nothing else chooses a hash function.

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
    """Returns the first `digits` hex digits of the SHA-256 of `content`.

    Example:
        >>> hash_bytes(b"abc", digits=8)
        'ba7816bf'
    """
    return hashlib.sha256(content).hexdigest()[:digits]


def hash_parts(parts: Iterable[Bytes], digits: int = 64) -> str:
    """Returns `digits` hex digits of the SHA-256 of the joined `parts`, without holding all in memory."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:digits]


def hash_text(text: str, digits: int = 64) -> str:
    """Returns `digits` hex digits of the SHA-256 of `text` in UTF-8, even if it isn't valid Unicode."""
    return hash_bytes(text.encode(errors="surrogatepass"), digits)


def hash_json(value: object, digits: int = 64) -> str:
    """Returns `digits` hex digits of the SHA-256 of `value` as JSON, with the keys sorted."""
    return hash_text(json.dumps(value, sort_keys=True), digits)


def hash_file(path: Path) -> str:
    """Reads the file at `path`, and returns the SHA-256 of its content in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def crc32(content: Bytes, previous: int = 0) -> int:
    """Returns the CRC-32 of `content`. Given the `previous` CRC of what came before, it covers both."""
    return zlib.crc32(content, previous)
