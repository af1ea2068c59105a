"""Finds, checks and opens image files."""

import hashlib
import io
import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from purestep.core.errors import UserError, require, some
from purestep.data.files import write_json
from purestep.data.progress import Progress
from purestep.data.strings import Strings

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
FEATURE_SUFFIXES = (".npy", ".npz")
_SEARCH_DEPTH = 3


class Images(Protocol):
    def __len__(self) -> int: ...

    def open(self, index: int, short_side: int) -> Image.Image:
        """Upright and RGB. It may be scaled down, but not below `short_side`."""

    def digests(self, cache_dir: Path) -> Sequence[str]:
        """A checksum of each image's content."""


class ImageFiles:
    """Images on disk, or the files of their precomputed features."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = Strings(paths)

    def __len__(self) -> int:
        return len(self.paths)

    def open(self, index: int, short_side: int) -> Image.Image:
        return _decode(self.paths[index], self.paths[index], short_side)

    def digests(self, cache_dir: Path) -> Sequence[str]:
        """Reads and decodes each file once, so that a broken one stops a run at its start.

        Afterwards a file is read again only if its size or one of its time stamps has changed.
        """
        paths = list(self.paths)
        listing = hashlib.sha256("\n".join(paths).encode(errors="surrogatepass")).hexdigest()[:32]
        memo_file = cache_dir / "digests" / f"{listing}.json"
        try:
            known = json.loads(memo_file.read_bytes())
        except (OSError, ValueError):
            known = [["", ""]] * len(paths)
        stamps = [_stamp(path) for path in paths]
        stale = [index for index, stamp in enumerate(stamps) if known[index][0] != stamp]
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            with Progress("checking images", len(stale), "images") as progress:
                for index, digest in zip(stale, pool.map(_check, (paths[i] for i in stale)), strict=True):
                    known[index] = [stamps[index], digest]
                    progress.advance()
        finally:
            pool.shutdown(cancel_futures=True)
        if stale:
            write_json(memo_file, known, indent=None)
        return [digest for _, digest in known]


def _stamp(path: str) -> str:
    stat = os.stat(path)  # noqa: PTH116 (a Path per image would double the time)
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _check(path: str) -> str:
    content = Path(path).read_bytes()
    if not path.lower().endswith(FEATURE_SUFFIXES):
        _decode(io.BytesIO(content), path, 8)
    return hashlib.sha256(content).hexdigest()[:16]


def _decode(source: str | io.BytesIO, name: str, short_side: int) -> Image.Image:
    try:
        with Image.open(source) as file:
            file.draft(None, (short_side, short_side))  # A large JPEG then decodes at 1/2, 1/4 or 1/8.
            file.load()
            ImageOps.exif_transpose(file, in_place=True)
            return _as_rgb(file)
    except UnidentifiedImageError:
        raise UserError(
            f"Can't read the image {name}: it is in no known format. Replace or remove it."
        ) from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"Can't read the image {name}: {error}. Replace or remove it.") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which convert() would clip instead of scale.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def files_below(folder: Path, suffixes: tuple[str, ...], depth: int | None = None) -> Iterator[str]:
    for parent, folders, files in os.walk(folder, followlinks=depth is not None):
        too_deep = depth is not None and len(Path(parent).relative_to(folder).parts) >= depth
        folders[:] = [] if too_deep else sorted(name for name in folders if not name.startswith("."))
        for file in sorted(files):
            if file.lower().endswith(suffixes) and not file.startswith("."):
                yield f"{parent}{os.sep}{file}"


def expand(paths: Iterable[Path], suffixes: tuple[str, ...]) -> list[str]:
    """The given files, and the matching ones in the given folders."""
    found: list[str] = []
    for path in paths:
        require(path.exists(), f"{path} doesn't exist.")
        inside = list(files_below(path, suffixes)) if path.is_dir() else [str(path)]
        require(inside, f"{path} holds no file that ends with {', '.join(suffixes)}.")
        found += inside
    return found


class Finder:
    """Finds a file below `root` from the name in an annotation, which may lack folders or the suffix."""

    def __init__(self, root: Path, suffixes: tuple[str, ...]) -> None:
        self._root, self._suffixes = root.resolve(), suffixes

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in files_below(self._root, self._suffixes, _SEARCH_DEPTH):
            found[path.rpartition(os.sep)[2].rpartition(".")[0]].append(path)
        return found

    def find(self, name: str) -> str | None:
        direct = os.path.join(self._root, name)  # noqa: PTH118 (as in _stamp)
        if name.lower().endswith(self._suffixes) and os.path.isfile(direct):  # noqa: PTH113
            return direct
        base = name.rpartition("/")[2]
        stem = base.rpartition(".")[0] if base.lower().endswith(IMAGE_SUFFIXES + self._suffixes) else base
        candidates = self._by_stem.get(stem, [])
        for ending in (name, base):
            candidates = _ending_with(candidates, ending) or candidates
        if len(candidates) > 1:
            raise UserError(
                f"{name!r} could be any of {some(candidates)}. Give its folder in the annotations."
            )
        return candidates[0] if candidates else None


def _ending_with(paths: Collection[str], ending: str) -> list[str]:
    return [path for path in paths if path.replace(os.sep, "/").endswith(f"/{ending}")]
