"""Opens a data set's images by their index."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from purestep.data.images import locations
from purestep.data.images.checking import check_images, content_digest
from purestep.data.images.decoding import decode_image, read_image
from purestep.utils.errors import require
from purestep.utils.packed_strings import PackedStrings
from purestep.utils.writing import write_atomically


class Images(Protocol):
    @property
    def bits(self) -> int | None:
        """How many of a 16-bit image's bits make white, if the user has said so."""

    def __len__(self) -> int: ...

    def open(self, index: int, short_side: int) -> Image.Image:
        """Upright and RGB. It may be scaled down, but not below `short_side`."""

    def digests(self, cache_dir: Path) -> Sequence[str]:
        """A checksum of each image's content."""

    def picture_digests(self, cache_dir: Path) -> Sequence[str]:
        """A checksum of each image's pixels, which doesn't depend on how they are stored."""


class ImageFiles:
    """Images on disk, or the files of their precomputed features. See `locations` for what a path may be.

    `checks` has a `CHECK` for each, if they have been checked already.
    """

    def __init__(
        self, paths: Iterable[str], checks: np.ndarray | None = None, bits: int | None = None
    ) -> None:
        self.paths = paths if isinstance(paths, PackedStrings) else PackedStrings(paths)
        self._checks, self.bits = checks, bits

    def __len__(self) -> int:
        return len(self.paths)

    def open(self, index: int, short_side: int) -> Image.Image:
        location = self.paths[index]
        return decode_image(read_image(location), location, short_side, self.bits)

    def select(self, indices: Sequence[int] | np.ndarray) -> "ImageFiles":
        """Returns the images at these indices."""
        checks = None if self._checks is None else self._checks[np.asarray(indices, np.int64)]
        return ImageFiles((self.paths[index] for index in indices), checks, self.bits)

    def checks(self, cache_dir: Path) -> np.ndarray:
        """Returns a `CHECK` for each image, and refuses any that can't be read."""
        if self._checks is not None:
            return self._checks
        table, unreadable = check_images(self.paths, cache_dir)
        require(not unreadable, next(iter(unreadable.values()), ""))
        return table

    def digests(self, cache_dir: Path) -> Sequence[str]:
        return [digest.decode() for digest in self.checks(cache_dir)["digest"].tolist()]

    def picture_digests(self, cache_dir: Path) -> Sequence[str]:
        return [digest.decode() for digest in self.checks(cache_dir)["picture"].tolist()]


@dataclass(frozen=True)
class _VerifiedFiles:
    files: ImageFiles
    expected_digests: Sequence[str]

    @property
    def bits(self) -> int | None:
        return self.files.bits

    def __len__(self) -> int:
        return len(self.files)

    def open(self, index: int, short_side: int) -> Image.Image:
        location = self.files.paths[index]
        content = read_image(location)
        require(
            content_digest(content) == self.expected_digests[index],
            f"{locations.name_of(location)} was rewritten after this command had checked it, so its features "
            "aren't cached. Run the command again once nothing writes to the images.",
        )
        return decode_image(content, location, short_side, self.bits)

    def digests(self, cache_dir: Path) -> Sequence[str]:
        return self.expected_digests

    def picture_digests(self, cache_dir: Path) -> Sequence[str]:
        return self.files.picture_digests(cache_dir)


def verified(images: Images, digests: Sequence[str]) -> Images:
    """Returns the same images, but opening one is refused unless the bytes just read have its digest."""
    return _VerifiedFiles(images, digests) if isinstance(images, ImageFiles) else images


def png_bytes(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def write_png(path: Path, pixels: np.ndarray) -> None:
    write_atomically(path, png_bytes(pixels))
