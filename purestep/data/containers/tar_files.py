"""WebDataset's tar shards. A sample is the members whose names agree up to the base name's first dot."""

import json
import re
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from purestep.data.containers.records import Embedded, Rows
from purestep.data.images.finding import IMAGE_SUFFIXES
from purestep.data.images.locations import span
from purestep.utils.archives import require_within_limit
from purestep.utils.derived_files import DerivedFile
from purestep.utils.errors import UserError, require
from purestep.utils.files import decode_text
from purestep.utils.progress import Progress

_IMAGES = {"image", "img", "ppm", "pgm", "jp2", "heif", "jxl", *(suffix[1:] for suffix in IMAGE_SUFFIXES)}
_TEXTS = ("txt", "caption", "text")
_ANNOTATIONS = {*_TEXTS, "cls", "json"}
_NO_SAMPLE = re.compile(r"(^|/)(\.[^/]*$|__MACOSX/|__\w+__/|(readme|licen[cs]e)\.(txt|json)$)", re.IGNORECASE)
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_MOST_PADDING = 1 << 22

# For each extension, an image's offset and size, or an annotation's bytes as Latin-1, which JSON can hold.
_Sample = dict[str, Any]


def shard_rows(path: Path, name: str, cache_dir: Path) -> Rows:
    index, file = (
        DerivedFile.for_content(path, cache_dir, "containers", ".jsonl").create_if_missing(
            partial(_write_index, path)
        ),
        str(path.absolute()),
    )
    for key, sample, main in _indexed(index):
        row: dict[str, Any] = {}
        for extension, value in sample.items():
            if isinstance(value, list):
                member = f"{key}.{extension}"
                image = Embedded(member, span(file, value[0], value[1], f"{name}/{member}"))
                row["image" if extension == main else extension.lower()] = image
            else:
                row[extension.lower()] = value.encode("latin-1")
        yield f"{path}, sample {key}", _with_columns(row, f"{path}, {key}")


def _with_columns(row: dict[str, Any], where: str) -> dict[str, Any]:
    """Turns the members that WebDataset gives a meaning into columns. Others keep their extension's name."""
    if text := next((extension for extension in _TEXTS if extension in row), None):
        row["text"] = row.pop(text)
    extension = "cls"
    try:
        if "cls" in row:
            label = decode_text(row.pop("cls"), f"{where}.cls")[0].strip()
            row["label"] = int(label) if re.fullmatch(r"0|-?[1-9][0-9]*", label) else label
        for extension in [name for name in row if name.rpartition(".")[2] == "json"]:
            row[extension] = json.loads(row[extension])
    except (ValueError, RecursionError) as error:
        raise UserError(f"Can't read {where}.{extension}: {error}.") from None
    if isinstance(row.get("json"), dict):
        row |= {f"json.{key}" if key in row else key: value for key, value in row.pop("json").items()}
    return row


def _indexed(index: Path) -> Iterator[tuple[str, _Sample, str | None]]:
    with index.open("rb") as lines:
        try:
            count = json.loads(lines.readline())
            for _ in range(count):
                yield json.loads(lines.readline())
        except (ValueError, TypeError):
            raise UserError(f"The index {index} is damaged. Delete it, and it is made again.") from None


def _write_index(path: Path, index: BinaryIO) -> None:
    samples = _samples(path)
    require(samples, f"{path} holds no samples, such as 0001.jpg with 0001.txt. Unpack it.")
    images = [[extension for extension in sample if extension.lower() in _IMAGES] for _, sample in samples]
    # Beside a.jpg, a.png may be its mask. Then neither is the image until the user names its column.
    is_clear = max(map(len, images)) == 1
    index.write(b"%d\n" % len(samples))
    for (key, sample), own in zip(samples, images, strict=True):
        index.write(json.dumps([key, sample, own[0] if own and is_clear else None]).encode() + b"\n")


def _samples(path: Path) -> list[tuple[str, _Sample]]:
    """A sample's members need not be neighbours, since `tar` writes a folder in any order."""
    samples: list[tuple[str, _Sample]] = []
    latest: dict[str, _Sample] = {}
    for name, value in _members(path):
        folder, slash, base = name.rpartition("/")
        stem, _, extension = base.partition(".")
        key = folder + slash + stem
        if key not in latest or extension in latest[key]:
            latest[key] = {}
            samples.append((key, latest[key]))
        latest[key][extension] = value
    return samples


def _members(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open("rb") as file:
            try:
                yield from _scan(file, path)
            except (tarfile.TarError, ValueError, OverflowError, MemoryError) as error:
                if isinstance(error, UserError):
                    raise
                file.seek(0)
                require(
                    not file.read(6).startswith(_COMPRESSED),
                    f"{path} is compressed, so its images can't be read by index. Decompress it to a "
                    "plain .tar file, for example with gunzip, or unpack it with tar -xf.",
                )
                raise UserError(f"{path} is damaged or cut off. Copy or download it again.") from None
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from None


def _scan(file: BinaryIO, path: Path) -> Iterator[tuple[str, Any]]:
    length, spans, done = path.stat().st_size, {}, 0
    with (
        tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive,
        Progress(f"indexing {path.name}", length, "bytes") as progress,
    ):
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            progress.advance(archive.offset - done)
            done, name = archive.offset, member.name.removeprefix("./")
            require_within_limit(member.size, f"{path}/{name}")
            require(not member.issparse(), f"{path}/{name} is stored sparsely. Pack it without --sparse.")
            if member.size < 0 or member.offset_data + member.size > length:
                raise tarfile.ReadError
            if member.isfile():
                spans[member.name] = (member.offset_data, member.size)
            place = spans.get(member.linkname if member.islnk() else member.name)
            if not place or "." not in name.rpartition("/")[2] or _NO_SAMPLE.search(name):
                continue
            kind = name.rpartition(".")[2].lower()
            if kind in _IMAGES:
                yield name, place
            elif kind in _ANNOTATIONS:
                file.seek(place[0])
                yield name, file.read(place[1]).decode("latin-1")
        # `tarfile` stops in silence at a missing or damaged header. A whole file ends with blocks of zeros.
        file.seek(archive.offset)
        rest = file.read(_MOST_PADDING)
        if not tarfile.BLOCKSIZE <= len(rest) < _MOST_PADDING or rest.strip(b"\0"):
            raise tarfile.ReadError
