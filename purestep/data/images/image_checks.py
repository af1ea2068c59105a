"""Decodes each image once, so that no step meets a broken one, and remembers what that has shown."""

import math
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import PIL

from purestep.data.images import locations
from purestep.data.images.decoding import describe_pixels, read_image
from purestep.data.images.file_search import list_input_files
from purestep.data.images.known_digests import content_digest, remember_digests
from purestep.data.images.regions import REGION_SUFFIXES, read_regions
from purestep.utils.derived_files import DerivedFile
from purestep.utils.errors import UserError, require
from purestep.utils.hashing import hash_bytes, hash_parts, hash_text
from purestep.utils.packed_strings import PackedStrings
from purestep.utils.progress import Progress
from purestep.utils.work_queue import divide_work

UNREADABLE = "!"
# What is known of one image. `stamp` is a hash of its file's stamp, `digest` is of its bytes, `picture` of
# its pixels, and `bits` are those that a 16-bit image needs.
CHECK = np.dtype([("stamp", "<u8"), ("digest", "S16"), ("picture", "S16"), ("bits", "u1")])
_CHECKED_AT_ONCE = 4096  # A pool holds a future for each file that it is given.
_DOUBTFUL_BITS = 14


class Checks(NamedTuple):
    """What checking some images has shown.

    Attributes:
        table: a `CHECK` for each image. An unreadable image has no digests.
        unreadable: why an image can't be read, by its index.
    """

    table: np.ndarray
    unreadable: dict[int, str]


def check_images(paths: Sequence[str] | PackedStrings, cache_dir: Path) -> Checks:
    """Reads and decodes images. Afterwards one is read again only if its file's stamp has changed.

    Args:
        paths: the images' locations, or those of files of their features.
        cache_dir: the cache's folder, which remembers the results.
    """
    paths_digest = _hash_lines(paths)
    stamps = list(locations.file_stamps(paths))
    # The memo also says that the files can be decoded, which depends on Pillow.
    memo = DerivedFile.for_key(("images", paths_digest, PIL.__version__), cache_dir, "digests", ".npz")
    table = memo.read(_load_table)
    if table is None:
        table = np.zeros(len(paths), CHECK)
    stamp_hashes = np.fromiter((int(hash_text(stamp, digits=16), 16) for stamp in stamps), np.uint64)
    stale = np.flatnonzero((table["stamp"] != stamp_hashes) | (table["digest"] == b""))
    table["stamp"] = stamp_hashes
    checks = Checks(table, {})
    if len(stale):
        _check_stale(checks, paths, stale, work_name=_hash_lines([paths_digest, hash_bytes(table.data)]))
        memo.save(lambda file: np.savez(file, table=checks.table))
    remember_digests(zip(paths, stamps, (digest.decode() for digest in table["digest"]), strict=True))
    return checks


def digests_or_causes(paths: Sequence[str], cache_dir: Path) -> list[str]:
    """Returns the digest of each image's bytes or, if it can't be read, `UNREADABLE` and the cause.

    Args:
        paths: the images' locations.
        cache_dir: the cache's folder.
    """
    table, unreadable = check_images(paths, cache_dir)
    return [
        f"{UNREADABLE}{unreadable[index]}" if index in unreadable else digest.decode()
        for index, digest in enumerate(table["digest"].tolist())
    ]


def find_readable_files(
    paths: Iterable[Path], suffixes: tuple[str, ...], cache_dir: Path
) -> tuple[list[Path], dict[str, str]]:
    """Sorts the inputs of a prediction into those that can be read and those that can't.

    Args:
        paths: the files and folders that the user has given.
        suffixes: those of the files that count in a folder.
        cache_dir: the cache's folder.

    Returns:
        The readable files, and the cause for each other path.
    """
    files = []
    causes = {}
    for path in paths:
        try:
            files += list_input_files([path], suffixes)
        except (UserError, OSError) as error:
            causes[str(path)] = str(error)
    for index, cause in sorted(check_images(files, cache_dir).unreadable.items()):
        causes[files[index]] = cause
    return [Path(file) for file in files if file not in causes], causes


def require_known_depth(table: np.ndarray, bits: int | None, where: object) -> None:
    """Refuses 16-bit images that are all dark, unless the user has said which value is white.

    Args:
        table: a `CHECK` for each image.
        bits: `Data.image_bits`, the number of bits that make white.
        where: what messages call the data.
    """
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


def _load_table(file: BinaryIO) -> np.ndarray:
    with np.load(file) as arrays:
        return arrays["table"]


def _hash_lines(lines: Iterable[str]) -> str:
    return hash_parts((f"{line}\n".encode(errors="surrogatepass") for line in lines), digits=32)


def _check_stale(
    checks: Checks, paths: Sequence[str] | PackedStrings, stale: np.ndarray, work_name: str
) -> None:
    """Fills in `checks` at the `stale` indices. The processes with the same `work_name` divide the work."""
    chunk_size = max(16, min(_CHECKED_AT_ONCE, len(stale) // 64))
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None)

    def indices_of(chunk: int) -> list[int]:
        return stale[chunk * chunk_size : (chunk + 1) * chunk_size].tolist()

    def check_chunk(chunk: int) -> list[str]:
        return list(pool.map(_check_image, (paths[index] for index in indices_of(chunk))))

    try:
        with Progress("checking images", len(stale), "images") as progress:
            for chunk, results in divide_work(work_name, math.ceil(len(stale) / chunk_size), check_chunk):
                for index, result in zip(indices_of(chunk), results, strict=True):
                    _record_result(checks, index, result)
                progress.advance(len(results))
    finally:
        pool.shutdown(cancel_futures=True)


def _check_image(location: str) -> str:
    """Returns the last three fields of a `CHECK`, or UNREADABLE and the cause, as a text to pass on."""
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


def _record_result(checks: Checks, index: int, result: str) -> None:
    stamp = checks.table[index]["stamp"]
    if result.startswith(UNREADABLE):
        checks.unreadable[index] = result.removeprefix(UNREADABLE)
        checks.table[index] = stamp, "", "", 0
    else:
        digest, picture, bits = result.split(" ")
        checks.table[index] = stamp, digest, picture, int(bits)
