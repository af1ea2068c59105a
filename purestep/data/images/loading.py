"""Checks and opens image files."""

import hashlib
import io
import json
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import PIL
from PIL import Image, ImageOps, UnidentifiedImageError

from purestep.base.cache import entry_path, hold
from purestep.base.errors import UserError, require
from purestep.base.progress import Progress
from purestep.base.sharing import shared
from purestep.base.strings import Strings
from purestep.base.writing import only_saving_time, write_atomically, write_json
from purestep.data.images import locations
from purestep.data.images.regions import REGION_SUFFIXES, read_regions
from purestep.data.images.signatures import why_unreadable
from purestep.data.images.stamps import remember_readings

MAX_PIXELS = 150_000_000
FULL_SIZE = 1 << 16  # a `short_side` at which no image is scaled down
UNREADABLE = "!"
_CHECKED_AT_ONCE = 4096  # A pool holds a future for each file that it is given.

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS takes its place.


class Images(Protocol):
    def __len__(self) -> int: ...

    def open(self, index: int, short_side: int) -> Image.Image:
        """Upright and RGB. It may be scaled down, but not below `short_side`."""

    def digests(self, cache_dir: Path) -> Sequence[str]:
        """A checksum of each image's content."""


class ImageFiles:
    """Images on disk, or the files of their precomputed features. See `locations` for what a path may be."""

    def __init__(self, paths: Iterable[str], digests: Iterable[str] | None = None) -> None:
        self.paths = Strings(paths)
        self._digests = None if digests is None else Strings(digests)

    def __len__(self) -> int:
        return len(self.paths)

    def open(self, index: int, short_side: int) -> Image.Image:
        location = self.paths[index]
        return _decode(_read(location), location, short_side)

    def digests(self, cache_dir: Path) -> Sequence[str]:
        if self._digests is not None:
            return list(self._digests)
        digests = checksums(list(self.paths), cache_dir)
        for digest in digests:
            require(not digest.startswith(UNREADABLE), digest.removeprefix(UNREADABLE))
        return digests


@dataclass(frozen=True)
class _VerifiedFiles:
    files: ImageFiles
    expected_digests: Sequence[str]

    def __len__(self) -> int:
        return len(self.files)

    def open(self, index: int, short_side: int) -> Image.Image:
        location = self.files.paths[index]
        content = _read(location)
        require(
            content_digest(content) == self.expected_digests[index],
            f"{locations.name_of(location)} was rewritten after this command had checked it, so its features "
            "aren't cached. Run the command again once nothing writes to the images.",
        )
        return _decode(content, location, short_side)

    def digests(self, cache_dir: Path) -> Sequence[str]:
        return self.expected_digests


def verified(images: Images, digests: Sequence[str]) -> Images:
    """Returns the same images, but opening one is refused unless the bytes just read have its digest."""
    return _VerifiedFiles(images, digests) if isinstance(images, ImageFiles) else images


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def checksums(paths: Sequence[str], cache_dir: Path) -> list[str]:
    """Each file's digest, or UNREADABLE and the cause. It decodes them, so that no step meets a broken one.

    Afterwards a file is read again only if its size or one of its time stamps has changed.
    """
    listing = hashlib.sha256("\n".join(paths).encode(errors="surrogatepass")).hexdigest()[:32]
    # The memo also says that the files can be decoded, which depends on Pillow.
    memo_file = hold(entry_path(cache_dir, "digests", ("images", listing, PIL.__version__), ".json"))
    try:
        known = json.loads(memo_file.read_bytes())
    except (OSError, ValueError):
        known = [["", ""]] * len(paths)
    stamps = list(locations.stamps(paths))
    stale = [
        i for i, stamp in enumerate(stamps) if known[i][0] != stamp or known[i][1].startswith(UNREADABLE)
    ]
    for index, digest in zip(stale, _checked([(paths[i], stamps[i]) for i in stale]), strict=True):
        known[index] = [stamps[index], digest]
    remember_readings((path, stamp, digest) for path, (stamp, digest) in zip(paths, known, strict=True))
    if stale:
        with only_saving_time():
            write_json(memo_file, known, indent=None)
    return [digest for _, digest in known]


def _checked(files: Sequence[tuple[str, str]]) -> list[str]:
    """`files` are locations with their stamps. The processes that see the same ones divide them."""
    size, digests = max(16, min(_CHECKED_AT_ONCE, len(files) // 64)), [""] * len(files)
    name = hashlib.sha256(ascii(files).encode()).hexdigest()[:32]
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None)

    def check(chunk: int) -> list[str]:
        return list(pool.map(_check, (location for location, _ in files[chunk * size : (chunk + 1) * size])))

    try:
        with Progress("checking images", len(files), "images") as progress:
            for chunk, found in shared(name, math.ceil(len(files) / size), check):
                digests[chunk * size : (chunk + 1) * size] = found
                progress.advance(len(found))
    finally:
        pool.shutdown(cancel_futures=True)
    return digests


def _check(location: str) -> str:
    try:
        content = _read(location)
        if location.lower().endswith(REGION_SUFFIXES):
            read_regions(location)
        else:
            _decode(content, location, 8)
    except UserError as error:
        return f"{UNREADABLE}{error}"
    return content_digest(content)


def _read(location: str) -> bytes:
    try:
        return locations.read(location)
    except OSError as error:
        raise UserError(f"Can't read the image {locations.name_of(location)}: {error}.") from None


def _decode(content: bytes, location: str, short_side: int) -> Image.Image:
    try:
        with Image.open(io.BytesIO(content)) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"{file.width} x {file.height} pixels are past the limit of {MAX_PIXELS:,}")
            file.draft(None, (short_side, short_side))  # A large JPEG then decodes at 1/2, 1/4 or 1/8.
            file.load()
            ImageOps.exif_transpose(file, in_place=True)
            return _as_rgb(file)
    except UnidentifiedImageError:
        cause = why_unreadable(content)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = str(error).rstrip(".")
    raise UserError(f"Can't read the image {locations.name_of(location)}: {cause}.")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no known range. Save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16 bits, which convert() would clip instead of scale.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def png_bytes(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def write_png(path: Path, pixels: np.ndarray) -> None:
    write_atomically(path, png_bytes(pixels))
