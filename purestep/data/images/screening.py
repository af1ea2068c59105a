"""Sorts the files that are given for a prediction into those that can be read and those that can't."""

from collections.abc import Iterable
from pathlib import Path

from purestep.data.images.checking import UNREADABLE, checksums
from purestep.data.images.finding import expand
from purestep.utils.errors import UserError


def screened(
    paths: Iterable[Path], suffixes: tuple[str, ...], cache_dir: Path
) -> tuple[list[Path], dict[str, str]]:
    """The readable files among `paths` and in their folders, and for each other one the cause."""
    files, causes = [], {}
    for path in paths:
        try:
            files += expand([path], suffixes)
        except (UserError, OSError) as error:
            causes[str(path)] = str(error)
    for file, digest in zip(files, checksums(files, cache_dir), strict=True):
        if digest.startswith(UNREADABLE):
            causes[file] = digest.removeprefix(UNREADABLE)
    return [Path(file) for file in files if file not in causes], causes
