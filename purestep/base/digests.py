"""Digests of whole files, which the cache remembers so that a launch needn't read the files again."""

import hashlib
import json
from pathlib import Path

from purestep.base.files import file_stamp
from purestep.base.writing import only_saving_time, write_json


def file_digest(path: Path, cache_dir: Path) -> str:
    """Returns the SHA-256 of a file's content, in hex. It reads the file only if its stamp has changed."""
    # The stamp is taken first: if the file is written meanwhile, no later stamp will match it.
    stamp, memo_file = file_stamp(str(path)), _memo_file(path, cache_dir)
    memo = _read_memo(memo_file)
    if stamp in memo:
        return memo[stamp]
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with only_saving_time():
        write_json(memo_file, {stamp: digest})
    return digest


def _memo_file(path: Path, cache_dir: Path) -> Path:
    name = hashlib.sha256(ascii(("file", str(path.resolve()))).encode()).hexdigest()[:32]
    return cache_dir / "digests" / f"{name}.json"


def _read_memo(memo_file: Path) -> dict[str, str]:
    """Returns the file's last stamp with its digest, or nothing if the memo is missing or damaged."""
    try:
        return dict(json.loads(memo_file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
