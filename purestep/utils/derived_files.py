"""Keeps in the cache what is slow to work out from a user's files: digests, indexes and copies.

All of it is a `DerivedFile`. One that is derived from a single file's content is named by that content, and
so survives a rename. Any other is named by a key, and holds the time stamps that say whether it still counts.
"""

import json
import os
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

from purestep.utils.cache import entry_path, hold, remove_if_unused
from purestep.utils.errors import UserError, require
from purestep.utils.files import file_stamp
from purestep.utils.hashing import hash_file
from purestep.utils.work_queue import divide_work
from purestep.utils.writing import json_bytes, replace_atomically, warn_if_write_fails

Content = TypeVar("Content")
# What `json` and `numpy` raise for a file that is missing, cut off or overwritten.
_MISSING_OR_DAMAGED = (OSError, ValueError, TypeError, LookupError, EOFError, zipfile.BadZipFile)


@dataclass(frozen=True)
class DerivedFile:
    """A file in the cache, which needn't exist yet. Pruning spares it until this process ends.

    Attributes:
        path: where the file lies.
        cache_dir: the cache's folder.
        origin: the file whose content it is derived from, if that content names it.
        origin_digest: the digest of that content.

    Example:
        >>> import tempfile
        >>> from pathlib import Path
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     origin = Path(folder, "words.txt")
        ...     _ = origin.write_text("a red circle")
        ...     index = DerivedFile.for_content(origin, Path(folder, "cache"), "indexes", ".json")
        ...     print(index.read(json.load))
        ...     index.save_json(origin.read_text().split())
        ...     print(index.read(json.load))
        None
        ['a', 'red', 'circle']
    """

    path: Path
    cache_dir: Path
    origin: Path | None = None
    origin_digest: str | None = None

    @staticmethod
    def for_key(key: object, cache_dir: Path, kind: str, suffix: str) -> "DerivedFile":
        """Returns the file that a key names.

        Args:
            key: a value whose `repr` tells this file from all others.
            cache_dir: the cache's folder.
            kind: one of `cache.KINDS`.
            suffix: the file's suffix, such as ".npz".
        """
        return DerivedFile(hold(entry_path(cache_dir, kind, key, suffix)), cache_dir)

    @staticmethod
    def for_content(
        origin: Path, cache_dir: Path, kind: str, suffix: str, version: str = ""
    ) -> "DerivedFile":
        """Returns the file for what `origin` holds now, and deletes that for its former content if unused.

        Args:
            origin: the user's file.
            cache_dir: the cache's folder.
            kind: one of `cache.KINDS`.
            suffix: the derived file's suffix, such as ".jsonl".
            version: that of any library which reads the origin.
        """
        former_digests = _read_digests(_digest_memo(origin, cache_dir)).values()
        try:
            digest = file_digest(origin, cache_dir)
        except OSError as error:
            raise UserError(f"Can't read {origin}: {error.strerror}.") from None
        for former_digest in set(former_digests) - {digest}:
            with suppress(OSError):  # What can't be removed only takes room.
                remove_if_unused(entry_path(cache_dir, kind, (former_digest, suffix, version)))
        folder = hold(entry_path(cache_dir, kind, (digest, suffix, version)))
        return DerivedFile(folder / f"{digest[:32]}{suffix}", cache_dir, origin, digest)

    def read(self, parse: Callable[[BinaryIO], Content]) -> Content | None:
        """Returns what `parse` makes of the open file, or None if the file is missing or damaged."""
        try:
            with self.path.open("rb") as file:
                return parse(file)
        except _MISSING_OR_DAMAGED:
            return None

    def save(self, write: Callable[[BinaryIO], object]) -> None:
        """Replaces the file with what `write` puts into it. If the cache can't be written, it only warns.

        Raises:
            UserError: if the origin no longer has the content that names this file.
        """
        self._require_same_origin()
        with warn_if_write_fails(), replace_atomically(self.path) as partial, partial.open("wb") as file:
            write(file)

    def save_json(self, value: object) -> None:
        """Saves `value` as JSON, as `save` does."""
        self.save(lambda file: file.write(json_bytes(value, indent=None)))

    def create_if_missing(self, write: Callable[[BinaryIO], object]) -> Path:
        """Lets `write` fill the file unless it exists, and returns its path.

        This is for a file that is read from disk while it is used, and so can't be done without.

        Raises:
            UserError: if the cache can't be written, or the origin has changed meanwhile.
        """
        if self.path.exists():
            return self.path
        with replace_atomically(self.path, f"the index of {self.origin} to ") as partial:
            with partial.open("wb") as file:
                write(file)
            self._require_same_origin()
            if self.path.exists():  # Another process was quicker, and may be reading its file.
                partial.unlink()
        return self.path

    def _require_same_origin(self) -> None:
        require(
            self.origin is None or file_digest(self.origin, self.cache_dir) == self.origin_digest,
            f"{self.origin} was rewritten while it was being read. Run the command again once nothing "
            "writes to it.",
        )


def file_digest(path: Path, cache_dir: Path) -> str:
    """Returns the SHA-256 of a file's content in hex, and reads the file only if its stamp has changed.

    Args:
        path: the file.
        cache_dir: the cache's folder, which remembers the digest.

    Raises:
        OSError: if the file can't be read.
    """
    # The stamp is taken first: if the file is written meanwhile, no later stamp will match it.
    stamp = file_stamp(str(path))
    memo = _digest_memo(path, cache_dir)
    digests = _read_digests(memo)
    if stamp in digests:
        return digests[stamp]
    # Of a run's processes, only the first to come here reads the file.
    [(_, (digest, error_number))] = divide_work(f"{memo.path.stem} {stamp}", 1, lambda _: _try_to_hash(path))
    if error_number:
        raise OSError(int(error_number), os.strerror(int(error_number)), str(path))
    memo.save_json({stamp: digest})
    return digest


def _try_to_hash(path: Path) -> list[str]:
    """Returns a digest and an errno, one of them empty. If it raised, the other processes would hang."""
    try:
        return [hash_file(path), ""]
    except OSError as error:
        return ["", str(error.errno)]


def _digest_memo(path: Path, cache_dir: Path) -> DerivedFile:
    return DerivedFile.for_key(("file", str(path.resolve())), cache_dir, "digests", ".json")


def _read_digests(memo: DerivedFile) -> dict[str, str]:
    """Returns a file's last digest by the stamp that it had then, or nothing if there is no whole memo."""
    return memo.read(lambda file: dict(json.load(file))) or {}
