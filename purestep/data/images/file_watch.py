"""Notices images that are rewritten or deleted while a run reads them."""

from collections.abc import Sequence
from pathlib import Path

from purestep.data.images import locations, regions
from purestep.data.images.checking import content_digest
from purestep.data.images.loading import ImageFiles, Images
from purestep.data.images.stamps import remember_readings, unconfirmed_readings
from purestep.utils.errors import UserError, list_some, require
from purestep.utils.packed_strings import PackedStrings


class FileWatch:
    """Holds images to the digests that a run has recorded for them. Any thread may ask it."""

    def __init__(self) -> None:
        # Each stage adds the same images, so they are keyed by their paths' identity and their digests.
        self._watched: dict[tuple[int, int], tuple[PackedStrings, PackedStrings]] = {}

    def add(self, images: Images, digests: Sequence[str]) -> None:
        """Watches `images`, if they are files. The stamps were noted when `digests` were computed."""
        if isinstance(images, ImageFiles):
            self._watched[id(images.paths), hash(tuple(digests))] = images.paths, PackedStrings(digests)

    def require_unchanged(self) -> None:
        """Refuses images that have changed or are gone. It reads only those with a new stamp."""
        faults = []
        for paths, digests in list(self._watched.values()):  # Another thread may add meanwhile.
            faults += _faults(paths, digests)
        require(
            not faults,
            f"The data has changed during the run:{list_some(list(dict.fromkeys(faults)))}\n"
            "Put the files back as they were, and the same command resumes from the last checkpoint.",
        )


def _faults(paths: PackedStrings, digests: PackedStrings) -> list[str]:
    suspects = unconfirmed_readings(zip(paths, locations.stamps(paths), digests, strict=True))
    faults, intact = [], []
    for index, stamp in zip(suspects, locations.stamps(paths[index] for index in suspects), strict=True):
        if fault := _fault(paths[index], digests[index]):
            faults.append(fault)
        else:  # It was only touched, or its permissions have changed.
            intact.append((index, stamp))
    if intact:
        remember_readings((paths[index], stamp, digests[index]) for index, stamp in intact)
    return faults


def _fault(location: str, digest: str) -> str | None:
    """Reads an image or a row of features again, and says what is wrong with it, if anything."""
    file, is_row = locations.file_of(location), regions.is_row(location)
    name = file if is_row else locations.name_of(location)
    try:
        digest_now = regions.read_row_digest(location) if is_row else content_digest(locations.read(location))
    except (OSError, UserError):
        return f"{name} can no longer be read" if Path(file).exists() else f"{file} is gone"
    return None if digest_now == digest else f"{name} was rewritten"
