"""Treats a zip file as a folder, so that a path may lead into it, as in photos.zip/photos/captions.csv.

The functions take ordinary paths too. Whatever is unpacked, from a zip file or a gzipped one, is held to the
limits here, so that a small file can't fill the memory.

`zipfile` reads the directory, and unpacks and verifies the members. But no `ZipFile` stays open: it holds
500 bytes for each member, and each worker would need its own. A `Member` lets any process or thread read
its file without the directory.
"""

# `os.path` is much quicker than a `Path` for each image, and takes a link that loops for a missing file.
# ruff: noqa: PTH110, PTH112, PTH113, PTH116, PTH123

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
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from purestep.utils.errors import UserError
from purestep.utils.hashing import crc32

MAX_UNPACKED_BYTES = 1 << 32
MAX_PACKING_RATIO = 100
MAX_FOLDER_DEPTH = 100
_BYTES_AT_ANY_RATIO = 1 << 28
_KEPT_BYTES = 1 << 26  # Anything longer is measured before it is kept.
_ZIP_SUFFIX = re.compile(rf"\.zip(?=/|{re.escape(os.sep)}|$)", re.IGNORECASE)
_GZIP_MARK = b"\x1f\x8b"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its mark, and the lengths of the name and of the extra fields
_ENCRYPTED_FLAG = 0x1
_UTF8_FLAG = 0x800
_UNICODE_NAME_FIELD = 0x7075

# Opens a stream of bytes, at its start, each time that it is called.
_Opener = Callable[[], AbstractContextManager[Any]]


class Member(NamedTuple):
    """A file in a zip file, as the zip file's directory describes it.

    Attributes:
        offset: where the member's header starts in the zip file.
        size: its length in bytes, unpacked.
        packed_size: its length in the zip file.
        method: how it is packed, such as `zipfile.ZIP_DEFLATED`.
        crc: the CRC-32 of its unpacked content.
        flags: the zip format's general purpose bits.
    """

    offset: int
    size: int
    packed_size: int
    method: int
    crc: int
    flags: int


class _ZipPath(NamedTuple):
    archive: str
    inner: str  # the rest of the path, with forward slashes. It is "" for the zip file itself.


class _Directory(NamedTuple):
    members: dict[str, Member]
    folders: dict[str, set[str]]  # the names in each folder. The top folder is "".


def exists(path: Path | str) -> bool:
    """Returns whether there is a file or a folder at `path`."""
    if leads_into_zip(path):
        return is_dir(path) or is_file(path)
    return os.path.exists(path)


def is_dir(path: Path | str) -> bool:
    """Returns whether `path` is a folder, a zip file, or a folder in a zip file."""
    if zip_path := _split_zip_path(path):
        return not zip_path.inner or zip_path.inner in _directory_of(zip_path.archive).folders
    return os.path.isdir(path)


def is_file(path: Path | str) -> bool:
    """Returns whether `path` is a file in a folder or in a zip file. A zip file itself counts as a folder."""
    if leads_into_zip(path):
        return find_member(path) is not None
    return os.path.isfile(path)


def leads_into_zip(path: Path | str) -> bool:
    """Returns whether `path` is a zip file, or continues inside one."""
    return _split_zip_path(path) is not None


def list_children(path: Path) -> list[Path]:
    """Returns the sorted paths of the files and folders in the folder at `path`."""
    folders, files = list_folder(path)
    return [path / name for name in sorted({*folders, *files})]


def list_folder(path: Path | str) -> tuple[list[str], list[str]]:
    """Returns the sorted names of the folders at `path`, and those of the files, which include zip files."""
    with _explain_read_errors(path):
        if zip_path := _split_zip_path(path):
            folders = _directory_of(zip_path.archive).folders
            if zip_path.inner not in folders:
                raise FileNotFoundError
            prefix = f"{zip_path.inner}/" if zip_path.inner else ""
            is_folder = {name: prefix + name in folders for name in folders[zip_path.inner]}
        else:
            with os.scandir(path) as entries:
                is_folder = {entry.name: _is_folder(entry) for entry in entries}
    names = sorted(is_folder.keys() - {"__MACOSX"})
    return [name for name in names if is_folder[name]], [name for name in names if not is_folder[name]]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def resolve(path: Path) -> Path:
    """Returns `path.resolve()`, except that a link to a zip file keeps its name, which marks it as one."""
    if zip_path := _split_zip_path(path):
        archive = Path(zip_path.archive)
        return archive.parent.resolve() / archive.name / zip_path.inner
    return path.resolve()


def find_member(path: Path | str) -> tuple[str, Member] | None:
    """Returns the zip file and the member that `path` leads to, or None if it leads to no member."""
    zip_path = _split_zip_path(path)
    if zip_path is None or not zip_path.inner:
        return None
    member = _directory_of(zip_path.archive).members.get(zip_path.inner)
    return None if member is None else (zip_path.archive, member)


def read_bytes(path: Path) -> bytes:
    """Returns the content of the file at `path`, unpacked if it is gzipped.

    Raises:
        UserError: if the file is missing or damaged, or unpacks to more than the limits allow.

    Example:
        >>> import tempfile, zipfile
        >>> from pathlib import Path
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with zipfile.ZipFile(Path(folder, "set.zip"), "w") as archive:
        ...         archive.writestr("notes/a.txt", "hello")
        ...     read_bytes(Path(folder, "set.zip/notes/a.txt"))
        b'hello'
    """
    with _explain_read_errors(path):
        if leads_into_zip(path):
            return _read_from_zip(path)
        with path.open("rb") as file:
            if not file.peek(2).startswith(_GZIP_MARK):
                return file.read()
            if not file.seekable():  # A pipe can't be opened twice.
                packed = file.read()
                return _gunzip(partial(io.BytesIO, packed), len(packed))
        return _gunzip(partial(path.open, "rb"), path.stat().st_size)


def _read_from_zip(path: Path) -> bytes:
    archive_and_member = find_member(path)
    if archive_and_member is None:
        if is_dir(path):
            raise OSError("it is a folder, or a zip file")
        raise FileNotFoundError
    archive, member = archive_and_member
    opener = partial(_open_member, archive, member)
    with opener() as file:
        is_gzipped = file.peek(2).startswith(_GZIP_MARK)
    if is_gzipped:
        return _gunzip(opener, member.packed_size)
    return _read_within_limit(opener, member.packed_size)


def read_member(archive: str, member: Member, name: str) -> bytes:
    """Returns a member's unpacked content. Calls share no open file, so any thread or process may make one.

    Args:
        archive: the path of the zip file.
        member: what `find_member` has returned, in this process or another.
        name: what messages call the member.
    """
    with _explain_read_errors(name):
        if member.size > _KEPT_BYTES:
            return _read_within_limit(partial(_open_member, archive, member), member.packed_size)
        with _open_member(archive, member) as file:
            content = file.read(member.size + 1)  # `zipfile` verifies the CRC once it meets the end.
        if len(content) != member.size:
            raise zipfile.BadZipFile
        return content


def _open_member(archive: str, member: Member) -> zipfile.ZipExtFile:
    if member.flags & _ENCRYPTED_FLAG:
        raise OSError("it is encrypted. Unpack the zip file with its password")
    # `zipfile` unpacks the other methods without a bound on memory.
    if member.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        method = zipfile.compressor_names.get(member.method, member.method)  # type: ignore[attr-defined]
        raise OSError(f"it is packed with the method {method}, and not with deflate. Unpack the zip file")
    _check_size(member.size, member.packed_size)
    info = zipfile.ZipInfo()
    _, info.file_size, info.compress_size, info.compress_type, info.CRC, _ = member
    file = open(archive, "rb", buffering=0)  # noqa: SIM115 (The returned stream closes it.)
    try:
        file.seek(member.offset)
        mark, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        if mark != b"PK\3\4":
            raise zipfile.BadZipFile
        file.seek(name_length + extra_length, os.SEEK_CUR)
        return zipfile.ZipExtFile(file, "r", info, close_fileobj=True)
    except BaseException:
        file.close()
        raise


def require_within_limit(size: int, name: object, packed_size: int | None = None) -> None:
    """Refuses content that is too large to unpack, by itself or for the size that it is stored in.

    Args:
        size: the content's unpacked length in bytes.
        name: what the message calls the content.
        packed_size: its stored length in bytes, if that is known.
    """
    with _explain_read_errors(name):
        _check_size(size, packed_size)


def require_within_ratio(size: int, name: object, packed_size: int) -> None:
    """Refuses the content `name` if its `size` is too large for its `packed_size`.

    This is for content that is never unpacked all at once, and so may have any size by itself.
    """
    with _explain_read_errors(name):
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


def _read_within_limit(opener: _Opener, packed_size: int) -> bytes:
    """Reads a stream, and believes no header about its length.

    Long content is unpacked twice, first only to measure it, so that refusing it takes little memory.
    """
    with opener() as file:
        content = file.read(_KEPT_BYTES)
        size = len(content)
        _check_size(size, packed_size)
        while block := file.read(1 << 22):
            size += len(block)
            _check_size(size, packed_size)
    if size > len(content):
        with opener() as file:
            content = file.read(size)
    return content


def _gunzip(open_packed: _Opener, packed_size: int) -> bytes:
    @contextmanager
    def open_unpacked() -> Iterator[gzip.GzipFile]:
        with open_packed() as packed, gzip.GzipFile(fileobj=packed) as file:
            yield file

    return _read_within_limit(open_unpacked, packed_size)


@contextmanager
def _explain_read_errors(name: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{name} doesn't exist.") from None
    except (EOFError, zlib.error, zipfile.BadZipFile, gzip.BadGzipFile, struct.error):
        raise UserError(f"Can't read {name}: it is damaged or cut off. Copy or download it again.") from None
    except OSError as error:
        raise UserError(f"Can't read {name}: {error.strerror or error}.") from None


def _split_zip_path(path: Path | str) -> _ZipPath | None:
    """Returns the zip file that `path` leads into and the rest of the path, or None if there is none."""
    text = os.fspath(path)
    for match in _ZIP_SUFFIX.finditer(text):
        archive = text[: match.end()]
        if os.path.isfile(archive):
            inner = posixpath.normpath(text[match.end() :].replace(os.sep, "/").lstrip("/"))
            return _ZipPath(archive, "" if inner == "." else inner)
    return None


def _directory_of(archive: str) -> _Directory:
    stat = os.stat(archive)
    return _read_directory(archive, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=64)
def _read_directory(archive: str, stamp: tuple[int, ...]) -> _Directory:
    """Lists a zip file's members and folders. `stamp` keeps `lru_cache` from answering for an old file."""
    with _explain_read_errors(archive):
        try:
            with zipfile.ZipFile(archive) as file:
                infos = file.infolist()
        except (ValueError, NotImplementedError):  # A name or a version is damaged.
            raise zipfile.BadZipFile from None
    members = {}
    folders: dict[str, set[str]] = defaultdict(set, {"": set()})
    infos.reverse()
    while infos:  # Each is let go as it is read, since a million of them take half a gigabyte.
        info = infos.pop()
        stored_name = _decode_name(info).replace("\\", "/").replace("\0", "\ufffd")
        name = "/".join(part for part in stored_name.split("/") if part not in ("", ".", ".."))
        if name.count("/") > MAX_FOLDER_DEPTH:
            raise UserError(
                f"{archive}: the path {name[:40]}... is deeper than the limit of {MAX_FOLDER_DEPTH} folders."
            )
        if stored_name.endswith("/"):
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


def _decode_name(info: zipfile.ZipInfo) -> str:
    """Returns a member's name, also where `zipfile` misreads it.

    macOS writes UTF-8 without saying so. Windows writes a code page, and may add the name in UTF-8 in an
    extra field.
    """
    may_have_unicode_name = b"up" in info.extra  # the bytes of _UNICODE_NAME_FIELD
    if info.flag_bits & _UTF8_FLAG or (info.orig_filename.isascii() and not may_have_unicode_name):
        return info.orig_filename
    name = info.orig_filename.encode("cp437")
    extra = info.extra
    while len(extra) >= 4:
        field, length = struct.unpack_from("<HH", extra)
        if field == _UNICODE_NAME_FIELD and extra[5:9] == struct.pack("<I", crc32(name)):
            name = extra[9 : 4 + length]
        extra = extra[4 + length :]
    try:
        return name.decode()
    except UnicodeDecodeError:
        return info.orig_filename
