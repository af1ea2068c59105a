"""Notices images that are rewritten or deleted while a run reads them."""

from collections.abc import Sequence
from pathlib import Path

from purestep.data.images import locations
from purestep.data.images.image_files import ImageFiles, Images
from purestep.data.images.known_digests import content_digest, find_unknown_digests, remember_digests
from purestep.utils.errors import UserError, list_some, require
from purestep.utils.packed_strings import PackedStrings


class FileWatch:
    """The images of a run, with the digests that it has recorded for them. Any thread may use it."""

    def __init__(self) -> None:
        # Each stage adds the same images, so they are keyed by their paths' identity and their digests.
        self._watched: dict[tuple[int, int], tuple[PackedStrings, PackedStrings]] = {}

    def add(self, images: Images, digests: Sequence[str]) -> None:
        """Watches `images`, if they are files. Their stamps were noted when `digests` were computed."""
        if isinstance(images, ImageFiles):
            self._watched[id(images.paths), hash(tuple(digests))] = images.paths, PackedStrings(digests)

    def require_unchanged(self) -> None:
        """Raises a `UserError` if an image has changed or is gone. Only those with a new stamp are read."""
        faults = []
        for paths, digests in list(self._watched.values()):  # Another thread may add meanwhile.
            faults += _find_faults(paths, digests)
        require(
            not faults,
            f"The data has changed during the run:{list_some(list(dict.fromkeys(faults)))}\n"
            "Put the files back as they were, and the same command resumes from the last checkpoint.",
        )


def _find_faults(paths: PackedStrings, digests: PackedStrings) -> list[str]:
    suspects = find_unknown_digests(zip(paths, locations.file_stamps(paths), digests, strict=True))
    stamps = locations.file_stamps(paths[index] for index in suspects)
    faults = []
    intact = []
    for index, stamp in zip(suspects, stamps, strict=True):
        if fault := _describe_fault(paths[index], digests[index]):
            faults.append(fault)
        else:  # The file was only touched, or its permissions have changed.
            intact.append((index, stamp))
    if intact:
        remember_digests((paths[index], stamp, digests[index]) for index, stamp in intact)
    return faults


def _describe_fault(location: str, digest: str) -> str | None:
    """Reads an image or its features again, and returns what is wrong, or None if it still has `digest`."""
    file = locations.file_of(location)
    name = locations.name_of(location)
    try:
        content = locations.read(location)
    except (OSError, UserError):
        return f"{name} can no longer be read" if Path(file).exists() else f"{file} is gone"
    return None if content_digest(content) == digest else f"{name} was rewritten"
