"""Opens a data set's images by their index."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from purestep.data.images import locations
from purestep.data.images.decoding import decode_image, read_image
from purestep.data.images.image_checks import check_images
from purestep.data.images.known_digests import content_digest
from purestep.utils.errors import UserError, require
from purestep.utils.packed_strings import PackedStrings


class Images(Protocol):
    """A list of images, any of which can be opened at any time: files, or the built-in scenes."""

    @property
    def bits(self) -> int | None:
        """How many of a 16-bit image's bits make white, if the user has said so."""

    def __len__(self) -> int: ...

    def open(self, index: int, short_side: int) -> Image.Image:
        """Returns the image at `index`, upright and in RGB. It may be scaled down to `short_side` pixels."""

    def digests(self, cache_dir: Path) -> Sequence[str]:
        """Returns a digest of each image's content. The cache in `cache_dir` may remember them."""

    def picture_digests(self, cache_dir: Path) -> Sequence[str]:
        """Returns a digest of each image's pixels, however they are stored. `cache_dir` is as above."""


class ImageFiles:
    """`Images` on disk, or the files of their precomputed features.

    Args:
        paths: the location of each image. See `locations.py` for what that may be.
        checks: a `CHECK` for each image, if they have been checked already.
        bits: as `Images.bits`.

    Example:
        >>> import tempfile
        >>> from PIL import Image
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Image.new("L", (8, 6)).save(f"{folder}/a.png")
        ...     image = ImageFiles([f"{folder}/a.png"]).open(0, short_side=6)
        >>> image.mode, image.size
        ('RGB', (8, 6))
    """

    def __init__(
        self, paths: Iterable[str], checks: np.ndarray | None = None, bits: int | None = None
    ) -> None:
        self.paths = paths if isinstance(paths, PackedStrings) else PackedStrings(paths)
        self._checks = checks
        self.bits = bits

    def __len__(self) -> int:
        return len(self.paths)

    def open(self, index: int, short_side: int) -> Image.Image:
        """Reads and decodes the image at `index`, which may be scaled down to `short_side` pixels."""
        location = self.paths[index]
        return decode_image(read_image(location), location, short_side, self.bits)

    def select(self, indices: Sequence[int] | np.ndarray) -> "ImageFiles":
        """Returns the images at these `indices`."""
        checks = None if self._checks is None else self._checks[np.asarray(indices, np.int64)]
        return ImageFiles((self.paths[index] for index in indices), checks, self.bits)

    def checks(self, cache_dir: Path) -> np.ndarray:
        """Returns a `CHECK` for each image, with the cache in `cache_dir`. An unreadable image is refused."""
        if self._checks is not None:
            return self._checks
        table, unreadable = check_images(self.paths, cache_dir)
        if unreadable:
            raise UserError(next(iter(unreadable.values())))
        return table

    def digests(self, cache_dir: Path) -> Sequence[str]:
        """Returns a digest of each file's bytes, with the cache in `cache_dir`."""
        return [digest.decode() for digest in self.checks(cache_dir)["digest"].tolist()]

    def picture_digests(self, cache_dir: Path) -> Sequence[str]:
        """Returns a digest of each image's pixels, with the cache in `cache_dir`."""
        return [digest.decode() for digest in self.checks(cache_dir)["picture"].tolist()]


@dataclass(frozen=True)
class _VerifiedFiles:
    """The `Images` that `verify_on_open` returns."""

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


def verify_on_open(images: Images, digests: Sequence[str]) -> Images:
    """Returns `images` such that opening one fails unless the bytes just read have its entry in `digests`."""
    return _VerifiedFiles(images, digests) if isinstance(images, ImageFiles) else images
