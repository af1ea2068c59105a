"""Treats a zip file as a folder, so that a path may lead into it, as in photos.zip/photos/captions.csv."""

import gzip
import io
import os
import posixpath
import re
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from purestep.utils.errors import UserError

MAX_UNPACKED_BYTES = 1 << 32
MAX_PACKING_RATIO, MAX_FOLDER_DEPTH = 100, 100
_BYTES_AT_ANY_RATIO = 1 << 28
_KEPT_BYTES = 1 << 26  # Anything longer is measured before it is kept.
_ZIP_SUFFIX = re.compile(rf"\.zip(?=/|{re.escape(os.sep)}|$)", re.IGNORECASE)
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its mark, and the lengths of the name and of the extra fields
_IS_ENCRYPTED, _IS_UTF8, _UNICODE_NAME = 0x1, 0x800, 0x7075


class Member(NamedTuple):
    """All that is needed to read a file from a zip file without its directory."""

    offset: int
    size: int
    packed_size: int
    method: int
    crc: int
    flags: int


class _Directory(NamedTuple):
    members: dict[str, Member]
    folders: dict[str, set[str]]  # The top folder is "".


def exists(path: Path | str) -> bool:
    return (is_dir(path) or is_file(path)) if _inside(path) else os.path.exists(path)


def is_dir(path: Path | str) -> bool:
    if inside := _inside(path):
        return not inside[1] or inside[1] in _directory(inside[0]).folders
    return os.path.isdir(path)


def is_file(path: Path | str) -> bool:
    if inside := _inside(path):
        return bool(inside[1]) and inside[1] in _directory(inside[0]).members
    return os.path.isfile(path)


def children(path: Path) -> list[Path]:
    """What a folder holds, sorted. A zip file among them counts as a folder for `is_dir`."""
    folders, files = listing(path)
    return [path / name for name in sorted({*folders, *files})]


def listing(path: Path | str) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's folders, and those of its files, which here include zip files."""
    with _explained(path):
        if inside := _inside(path):
            directory, prefix = _directory(inside[0]), inside[1] and f"{inside[1]}/"
            if inside[1] not in directory.folders:
                raise FileNotFoundError
            found = {name: prefix + name in directory.folders for name in directory.folders[inside[1]]}
        else:
            with os.scandir(path) as entries:
                found = {entry.name: _is_folder(entry) for entry in entries}
    names = sorted(found.keys() - {"__MACOSX"})
    return [name for name in names if found[name]], [name for name in names if not found[name]]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def leads_into_zip(path: Path | str) -> bool:
    return _inside(path) is not None


def resolved(path: Path) -> Path:
    """Like `Path.resolve`, but a link to a zip file keeps its name, by which it is known for one."""
    if inside := _inside(path):
        archive = Path(inside[0])
        return archive.parent.resolve() / archive.name / inside[1]
    return path.resolve()


def member_at(path: Path | str) -> tuple[str, Member] | None:
    """The zip file and the member that a path leads to, if it does."""
    if (inside := _inside(path)) and inside[1] and (member := _directory(inside[0]).members.get(inside[1])):
        return inside[0], member
    return None


def read_bytes(path: Path) -> bytes:
    """A file's content, unpacked if it is gzipped."""
    with _explained(path):
        found = member_at(path)
        if not found and _inside(path):
            raise OSError("it is a folder, or a zip file") if is_dir(path) else FileNotFoundError
        opener: Callable[[], Any] = partial(_open_member, *found) if found else partial(path.open, "rb")
        with opener() as file:
            if not file.peek(2).startswith(b"\x1f\x8b"):
                return _within_limit(opener, found[1].packed_size) if found else file.read()
            packed_size = found[1].packed_size if found else path.stat().st_size
            if not found and not file.seekable():  # A pipe can't be opened twice.
                packed = file.read()
                opener, packed_size = partial(io.BytesIO, packed), len(packed)
        return _within_limit(partial(_gunzipped, opener), packed_size)


def read_member(archive: str, member: Member, name: str) -> bytes:
    """It shares no open file, so any thread or process may call it. `name` is for messages."""
    with _explained(name):
        if member.size > _KEPT_BYTES or not _is_readable(member):
            return _within_limit(partial(_open_member, archive, member), member.packed_size)
        # Each image of a batch is read here, and `zipfile`'s stream takes much longer than one call.
        with open(archive, "rb") as file:
            _seek_content(file, member)
            content = file.read(min(member.packed_size, 2 * _KEPT_BYTES))
        if member.method == zipfile.ZIP_DEFLATED:
            content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, member.size + 1)
        if len(content) != member.size or zlib.crc32(content) != member.crc:
            raise zipfile.BadZipFile
        return content


def _is_readable(member: Member) -> bool:
    return member.method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) and not member.flags & _IS_ENCRYPTED


def require_within_limit(size: int, name: object, packed_size: int | None = None) -> None:
    """Refuses content of `size` bytes if that is too many, by itself or for its `packed_size`."""
    with _explained(name):
        _check_size(size, packed_size)


def require_within_ratio(size: int, name: object, packed_size: int) -> None:
    """For content that is never unpacked all at once, and so may have any size."""
    with _explained(name):
        _check_ratio(size, packed_size)


def _check_size(size: int, packed_size: int | None) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise OSError(f"it unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB")
    if packed_size is not None:
        _check_ratio(size, packed_size)


def _check_ratio(size: int, packed_size: int) -> None:
    if size > max(_BYTES_AT_ANY_RATIO, MAX_PACKING_RATIO * packed_size):
        raise OSError(
            f"it unpacks to more than {_BYTES_AT_ANY_RATIO >> 20} MiB, and past the limit of "
            f"{MAX_PACKING_RATIO} times its own size. If that is right, store it unpacked"
        )


def _within_limit(opener: Callable[[], AbstractContextManager[Any]], packed_size: int) -> bytes:
    """No header is believed. Long content is unpacked twice, so that refusing it takes little memory."""
    with opener() as file:
        content = file.read(_KEPT_BYTES)
        _check_size(size := len(content), packed_size)
        while block := file.read(1 << 22):
            _check_size(size := size + len(block), packed_size)
    if size > len(content):
        with opener() as file:
            content = file.read(size)
    return content


@contextmanager
def _gunzipped(opener: Callable[[], AbstractContextManager[Any]]) -> Iterator[gzip.GzipFile]:
    with opener() as packed, gzip.GzipFile(fileobj=packed) as file:
        yield file


@contextmanager
def _open_member(archive: str, member: Member) -> Iterator[Any]:
    if member.flags & _IS_ENCRYPTED:
        raise OSError("it is encrypted. Unpack the zip file with its password")
    # `zipfile` unpacks the other methods without a bound on memory.
    if member.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        method = zipfile.compressor_names.get(member.method, member.method)  # type: ignore[attr-defined]
        raise OSError(f"it is packed with the method {method}, and not with deflate. Unpack the zip file")
    _check_size(member.size, member.packed_size)
    info = zipfile.ZipInfo()
    _, info.file_size, info.compress_size, info.compress_type, info.CRC, _ = member
    with open(archive, "rb") as file:
        _seek_content(file, member)
        yield zipfile.ZipExtFile(file, "r", info)


def _seek_content(file: io.BufferedReader, member: Member) -> None:
    file.seek(member.offset)
    mark, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    if mark != b"PK\3\4":
        raise zipfile.BadZipFile
    file.seek(sum(lengths), os.SEEK_CUR)


@contextmanager
def _explained(name: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{name} doesn't exist.") from None
    except (EOFError, zlib.error, zipfile.BadZipFile, gzip.BadGzipFile, struct.error):
        raise UserError(f"Can't read {name}: it is damaged or cut off. Copy or download it again.") from None
    except OSError as error:
        raise UserError(f"Can't read {name}: {error.strerror or error}.") from None


def _inside(path: Path | str) -> tuple[str, str] | None:
    """The zip file that a path leads into, and the rest of the path."""
    text = os.fspath(path)
    for match in _ZIP_SUFFIX.finditer(text):
        if os.path.isfile(archive := text[: match.end()]):
            rest = posixpath.normpath(text[match.end() :].replace(os.sep, "/").lstrip("/"))
            return archive, "" if rest == "." else rest
    return None


def _directory(archive: str) -> _Directory:
    stat = os.stat(archive)
    return _read_directory(archive, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=64)
def _read_directory(archive: str, stamp: tuple[int, ...]) -> _Directory:
    with _explained(archive):
        try:
            with zipfile.ZipFile(archive) as file:
                infos = file.infolist()
        except (ValueError, NotImplementedError):  # A damaged name or version.
            raise zipfile.BadZipFile from None
    members = {}
    folders: dict[str, set[str]] = defaultdict(set, {"": set()})
    infos.reverse()
    while infos:  # Each is let go as it is read, since a million of them take half a gigabyte.
        info = infos.pop()
        written = _name(info).replace("\\", "/").replace("\0", "\ufffd")
        name = "/".join(part for part in written.split("/") if part not in ("", ".", ".."))
        if name.count("/") > MAX_FOLDER_DEPTH:
            raise UserError(
                f"{archive}: the path {name[:40]}... is deeper than the limit of {MAX_FOLDER_DEPTH} folders."
            )
        if written.endswith("/"):
            folders.setdefault(name, set())
        elif name:
            sizes = (info.file_size, info.compress_size)
            members[name] = Member(info.header_offset, *sizes, info.compress_type, info.CRC, info.flag_bits)
        while name:  # Many programs write no entries for folders.
            name, _, base = name.rpartition("/")
            if base in folders[name]:
                break
            folders[name].add(base)
    return _Directory(members, dict(folders))


def _name(info: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without saying so. Windows writes a code page, and may add the name in UTF-8."""
    if info.flag_bits & _IS_UTF8 or (info.orig_filename.isascii() and b"up" not in info.extra):
        return info.orig_filename
    name, extra = info.orig_filename.encode("cp437"), info.extra
    while len(extra) >= 4:
        field, length = struct.unpack_from("<HH", extra)
        if field == _UNICODE_NAME and extra[5:9] == struct.pack("<I", zlib.crc32(name)):
            name = extra[9 : 4 + length]
        extra = extra[4 + length :]
    with suppress(UnicodeDecodeError):
        return name.decode()
    return info.orig_filename
