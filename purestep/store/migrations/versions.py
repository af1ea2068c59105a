"""Tells a folder in today's format from one in an earlier format."""

import json
from contextlib import suppress
from pathlib import Path

FORMAT_VERSION = 3


def is_outdated(folder: Path) -> bool:
    """Returns whether the folder is a run or an export in an earlier format."""
    for name in ("run.json", "export.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):  # The file's own reader reports these.
            return json.loads((folder / name).read_bytes())["format_version"] < FORMAT_VERSION
    return False
