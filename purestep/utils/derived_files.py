"""Digests of whole files, which the cache remembers so that a launch needn't read the files again."""

import hashlib
import json
import os
from pathlib import Path

from purestep.utils.cache import entry_path, hold
from purestep.utils.errors import require
from purestep.utils.files import file_stamp
from purestep.utils.sharing import shared
from purestep.utils.writing import only_saving_time, write_json


def file_digest(path: Path, cache_dir: Path) -> str:
    """Returns the SHA-256 of a file's content, in hex. It reads the file only if its stamp has changed."""
    # The stamp is taken first: if the file is written meanwhile, no later stamp will match it.
    stamp, memo_file = file_stamp(str(path)), hold(_memo_file(path, cache_dir))
    memo = _read_memo(memo_file)
    if stamp in memo:
        return memo[stamp]
    # Of a run's processes, only the first to come here reads the file.
    [(_, (digest, error_number))] = shared(f"{memo_file.stem} {stamp}", 1, lambda _: _digest_or_error(path))
    if error_number:
        raise OSError(int(error_number), os.strerror(int(error_number)), str(path))
    with only_saving_time():
        write_json(memo_file, {stamp: digest})
    return digest


def last_digest(path: Path, cache_dir: Path) -> str | None:
    """Returns what `file_digest` last gave for this path, whatever the file holds now."""
    return next(iter(_read_memo(_memo_file(path, cache_dir)).values()), None)


def require_digest(path: Path, digest: str, cache_dir: Path) -> None:
    """Refuses a file that has changed since it had `digest`, so that nothing is cached under the old one."""
    require(
        file_digest(path, cache_dir) == digest,
        f"{path} was rewritten while it was being read. Run the command again once nothing writes to it.",
    )


def _digest_or_error(path: Path) -> list[str]:
    """Returns a digest and an errno, one of them empty. If it raised, the other processes would wait on."""
    try:
        with path.open("rb") as file:
            return [hashlib.file_digest(file, "sha256").hexdigest(), ""]
    except OSError as error:
        return ["", str(error.errno)]


def _memo_file(path: Path, cache_dir: Path) -> Path:
    return entry_path(cache_dir, "digests", ("file", str(path.resolve())), ".json")


def _read_memo(memo_file: Path) -> dict[str, str]:
    """Returns the file's last stamp with its digest, or nothing if the memo is missing or damaged."""
    try:
        return dict(json.loads(memo_file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
