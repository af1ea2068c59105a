"""Decodes each image once, so that no step meets a broken one, and remembers what that has shown."""

import hashlib
import io
import math
import os
import zipfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL

from purestep.data.images import locations
from purestep.data.images.decoding import describe_pixels, read_image
from purestep.data.images.regions import REGION_SUFFIXES, read_regions
from purestep.data.images.stamps import remember_readings
from purestep.utils.cache import entry_path, hold
from purestep.utils.errors import UserError, require
from purestep.utils.packed_strings import PackedStrings
from purestep.utils.progress import Progress
from purestep.utils.work_queue import divide_work
from purestep.utils.writing import warn_if_write_fails, write_atomically

UNREADABLE = "!"
# `digest` is of the bytes, `picture` of the pixels, and `bits` are those that a 16-bit image needs.
CHECK = np.dtype([("stamp", "<u8"), ("digest", "S16"), ("picture", "S16"), ("bits", "u1")])
_CHECKED_AT_ONCE = 4096  # A pool holds a future for each file that it is given.
_DOUBTFUL_BITS = 14


class Checks(NamedTuple):
    table: np.ndarray  # a `CHECK` for each image. An unreadable one's is empty.
    unreadable: dict[int, str]  # the cause, by the image's index


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def checksums(paths: Sequence[str], cache_dir: Path) -> list[str]:
    """Returns the digest of each file's bytes, or UNREADABLE and the cause."""
    table, unreadable = check_images(paths, cache_dir)
    return [
        f"{UNREADABLE}{unreadable[index]}" if index in unreadable else digest.decode()
        for index, digest in enumerate(table["digest"].tolist())
    ]


def check_images(paths: Sequence[str] | PackedStrings, cache_dir: Path) -> Checks:
    """Checks each location. Afterwards a file is read again only if its size or a time stamp has changed."""
    listing, stamps = _digest_lines(paths), list(locations.stamps(paths))
    # The memo also says that the files can be decoded, which depends on Pillow.
    memo_file = hold(entry_path(cache_dir, "digests", ("images", listing, PIL.__version__), ".npz"))
    try:
        with memo_file.open("rb") as file, np.load(file) as memo:
            table = memo["table"]
    except (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile):
        table = np.zeros(len(paths), CHECK)
    numbers = np.fromiter((int(content_digest(stamp.encode()), 16) for stamp in stamps), np.uint64)
    stale = np.flatnonzero((table["stamp"] != numbers) | (table["digest"] == b""))
    table["stamp"] = numbers
    checks = Checks(table, {})
    if len(stale):
        _fill(checks, paths, stale, _digest_lines([listing, hashlib.sha256(table.data).hexdigest()]))
        with warn_if_write_fails():
            np.savez(content := io.BytesIO(), table=table)
            write_atomically(memo_file, content.getbuffer())
    remember_readings(zip(paths, stamps, (digest.decode() for digest in table["digest"]), strict=True))
    return checks


def require_known_depth(table: np.ndarray, bits: int | None, where: object) -> None:
    """Refuses 16-bit images that are all dark, unless `bits` says how many of their bits make white."""
    needed = int(table["bits"].max(initial=0))
    usual = max(8, needed + needed % 2)
    require(
        bits or not 0 < needed <= _DOUBTFUL_BITS,
        f"The 16-bit images of {where} use only {needed} bits, so they could be dark, or from a sensor with "
        f"fewer bits. Say which value is white with --image_bits={usual} or --image_bits=16 "
        "(Data.image_bits).",
    )
    require(
        needed <= (bits or 16),
        f"--image_bits (Data.image_bits) is {bits}, but the 16-bit images of {where} use {needed} bits.",
    )


def _digest_lines(lines: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for line in lines:
        digest.update(f"{line}\n".encode(errors="surrogatepass"))
    return digest.hexdigest()[:32]


def _fill(checks: Checks, paths: Sequence[str] | PackedStrings, stale: np.ndarray, name: str) -> None:
    """Checks the `stale` images. The processes that have the same `name` for that work divide it."""
    size = max(16, min(_CHECKED_AT_ONCE, len(stale) // 64))
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None)

    def indices_of(chunk: int) -> list[int]:
        return stale[chunk * size : (chunk + 1) * size].tolist()

    def check(chunk: int) -> list[str]:
        return list(pool.map(_check, (paths[index] for index in indices_of(chunk))))

    try:
        with Progress("checking images", len(stale), "images") as progress:
            for chunk, results in divide_work(name, math.ceil(len(stale) / size), check):
                for index, result in zip(indices_of(chunk), results, strict=True):
                    if result.startswith(UNREADABLE):
                        checks.unreadable[index], result = result.removeprefix(UNREADABLE), "  0"
                    digest, picture, bits = result.split(" ")
                    checks.table[index] = checks.table[index]["stamp"], digest, picture, int(bits)
                progress.advance(len(results))
    finally:
        pool.shutdown(cancel_futures=True)


def _check(location: str) -> str:
    """Returns the last three fields of a `CHECK` as text, or UNREADABLE and the cause."""
    try:
        content = read_image(location)
        if location.lower().endswith(REGION_SUFFIXES):
            read_regions(location)
            picture, bits = content_digest(content), 0
        else:
            picture, bits = describe_pixels(content, location)
    except UserError as error:
        return f"{UNREADABLE}{error}"
    return f"{content_digest(content)} {picture} {bits}"
