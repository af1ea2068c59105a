"""Reads WebDataset's tar files. A sample is the members whose names agree up to the base name's first dot.

Each file is read once, into an index in the cache: a line with the number of samples, and then a line of JSON
for each. The images stay in the tar file.
"""

import json
import re
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from purestep.data.containers.records import EmbeddedImage, Rows, damaged_index_error
from purestep.data.images.file_search import IMAGE_SUFFIXES
from purestep.data.images.locations import place_in_file
from purestep.utils.archives import require_within_limit
from purestep.utils.derived_files import DerivedFile
from purestep.utils.errors import UserError, require
from purestep.utils.files import decode_text
from purestep.utils.progress import Progress

# The extensions of the members that are read.
_IMAGES = {"image", "img", "ppm", "pgm", "jp2", "heif", "jxl", *(suffix[1:] for suffix in IMAGE_SUFFIXES)}
_TEXTS = ("txt", "caption", "text")
_ANNOTATIONS = {*_TEXTS, "cls", "json"}
_NO_SAMPLE = re.compile(r"(^|/)(\.[^/]*$|__MACOSX/|__\w+__/|(readme|licen[cs]e)\.(txt|json)$)", re.IGNORECASE)
_COMPRESSION_MARKS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, bzip2, xz and zstd
_MOST_PADDING = 1 << 22

# For each extension, an image's offset and size, or an annotation's bytes as Latin-1, which JSON can hold.
_Sample = dict[str, Any]


def read_tar_file(path: Path, name: str, cache_dir: Path) -> Rows:
    """Yields a row for each sample, with an `EmbeddedImage` for each image, and each text as bytes.

    Args:
        path: the tar file.
        name: what messages about its images call it.
        cache_dir: the cache's folder, which keeps the index.
    """
    index = DerivedFile.for_content(path, cache_dir, "containers", ".jsonl")
    index.create_if_missing(partial(_write_index, path))
    file = str(path.absolute())
    for key, sample, image_extension in _read_index(index.path):
        row: dict[str, Any] = {}
        for extension, value in sample.items():
            if isinstance(value, list):
                member = f"{key}.{extension}"
                offset, size = value
                column = "image" if extension == image_extension else extension.lower()
                row[column] = EmbeddedImage(member, place_in_file(file, offset, size, f"{name}/{member}"))
            else:
                row[extension.lower()] = value.encode("latin-1")
        yield f"{path}, sample {key}", _convert_members(row, f"{path}, {key}")


def _convert_members(row: dict[str, Any], where: str) -> dict[str, Any]:
    """Turns the members that WebDataset gives a meaning into columns. Others keep their extension's name."""
    for extension in _TEXTS:
        if extension in row:
            row["text"] = row.pop(extension)
            break
    extension = "cls"  # the member that is being read, for the message
    try:
        if "cls" in row:
            label = decode_text(row.pop("cls"), f"{where}.cls")[0].strip()
            row["label"] = int(label) if re.fullmatch(r"0|-?[1-9][0-9]*", label) else label
        for extension in [name for name in row if name.rpartition(".")[2] == "json"]:
            row[extension] = json.loads(row[extension])
    except (ValueError, RecursionError) as error:
        raise UserError(f"Can't read {where}.{extension}: {error}.") from None
    if isinstance(row.get("json"), dict):
        fields = row.pop("json")
        row |= {f"json.{key}" if key in row else key: value for key, value in fields.items()}
    return row


def _read_index(index: Path) -> Iterator[tuple[str, _Sample, str | None]]:
    """Yields each sample's key, its members, and the extension of the member that is its "image"."""
    with index.open("rb") as lines:
        try:
            count = json.loads(lines.readline())
            for _ in range(count):
                yield json.loads(lines.readline())
        except (ValueError, TypeError):
            raise damaged_index_error(index) from None


def _write_index(path: Path, index: BinaryIO) -> None:
    samples = _group_samples(path)
    require(samples, f"{path} holds no samples, such as 0001.jpg with 0001.txt. Unpack it.")
    # Beside a.jpg, a.png may be its mask. Then neither is the image until the user names its column.
    has_single_images = all(len(_image_extensions(sample)) <= 1 for _, sample in samples)
    index.write(b"%d\n" % len(samples))
    for key, sample in samples:
        extensions = _image_extensions(sample)
        image_extension = extensions[0] if extensions and has_single_images else None
        index.write(json.dumps([key, sample, image_extension]).encode() + b"\n")


def _image_extensions(sample: _Sample) -> list[str]:
    return [extension for extension in sample if extension.lower() in _IMAGES]


def _group_samples(path: Path) -> list[tuple[str, _Sample]]:
    """Returns the samples by key. Their members need not be neighbours: `tar` writes them in any order."""
    samples: list[tuple[str, _Sample]] = []
    latest: dict[str, _Sample] = {}
    for name, value in _read_members(path):
        folder, slash, base = name.rpartition("/")
        stem, _, extension = base.partition(".")
        key = folder + slash + stem
        if key not in latest or extension in latest[key]:  # A repeated member starts another sample.
            latest[key] = {}
            samples.append((key, latest[key]))
        latest[key][extension] = value
    return samples


def _read_members(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields what `_scan_members` does, and turns its errors into messages."""
    try:
        with path.open("rb") as file:
            try:
                yield from _scan_members(file, path)
            except UserError:
                raise
            except (tarfile.TarError, ValueError, OverflowError, MemoryError):
                file.seek(0)
                require(
                    not file.read(6).startswith(_COMPRESSION_MARKS),
                    f"{path} is compressed, so its images can't be read by index. Decompress it to a "
                    "plain .tar file, for example with gunzip, or unpack it with tar -xf.",
                )
                raise UserError(f"{path} is damaged or cut off. Copy or download it again.") from None
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from None


def _scan_members(file: BinaryIO, path: Path) -> Iterator[tuple[str, Any]]:
    """Yields the name of each member that belongs to a sample, with its value in a `_Sample`."""
    length = path.stat().st_size
    places = {}  # the offset and size of each file so far, since a hard link may refer to any
    scanned = 0
    with (
        tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive,
        Progress(f"indexing {path.name}", length, "bytes") as progress,
    ):
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            progress.advance(archive.offset - scanned)
            scanned = archive.offset
            name = member.name.removeprefix("./")
            require_within_limit(member.size, f"{path}/{name}")
            require(not member.issparse(), f"{path}/{name} is stored sparsely. Pack it without --sparse.")
            if member.size < 0 or member.offset_data + member.size > length:
                raise tarfile.ReadError
            if member.isfile():
                places[member.name] = (member.offset_data, member.size)
            place = places.get(member.linkname if member.islnk() else member.name)
            if not place or "." not in name.rpartition("/")[2] or _NO_SAMPLE.search(name):
                continue
            last_extension = name.rpartition(".")[2].lower()
            if last_extension in _IMAGES:
                yield name, place
            elif last_extension in _ANNOTATIONS:
                offset, size = place
                file.seek(offset)
                yield name, file.read(size).decode("latin-1")
        # `tarfile` stops in silence at a missing or damaged header. A whole file ends with blocks of zeros.
        file.seek(archive.offset)
        rest = file.read(_MOST_PADDING)
        if not tarfile.BLOCKSIZE <= len(rest) < _MOST_PADDING or rest.strip(b"\0"):
            raise tarfile.ReadError
