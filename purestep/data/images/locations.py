"""Says in one string where an image's bytes lie, so that any process can read them without an index.

A *location* is a path, which may lead into a zip file, or a *place* in a larger file: a member of a zip
file, an image in a tar file or in a copy of a Parquet file, or a line of a file of features. A place is
written as the file, some numbers and a name for messages. Locations are strings so that millions of them fit
in `PackedStrings`. No other module looks inside one.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from purestep.utils import archives
from purestep.utils.errors import UserError
from purestep.utils.files import file_stamp

_SEPARATOR = "\0"  # No path holds it.


class _Place(NamedTuple):
    file: str
    numbers: list[int]  # an offset and a size, all fields of an `archives.Member`, or none for a whole file
    name: str


def place_in_file(file: str, offset: int, size: int, name: str = "") -> str:
    """Returns the location of a range of a file's bytes.

    Args:
        file: the file's path.
        offset: where the range starts.
        size: its length.
        name: what messages call the range. By default they name the file.

    Example:
        >>> location = place_in_file("/data/0.tar", 512, 2048, "0.tar/cat.jpg")
        >>> name_of(location), file_of(location), offset_of(location)
        ('0.tar/cat.jpg', '/data/0.tar', 512)
    """
    return f"{file}{_SEPARATOR}{offset} {size}{_SEPARATOR}{name}"


def resolve_zip_path(location: str) -> str:
    """Turns a `location` that is a path into a zip file into a place, which is read without the directory.

    Any other location is returned as it is.
    """
    if _SEPARATOR in location:
        return location
    archive_and_member = archives.find_member(location)
    if archive_and_member is None:
        return location
    archive, member = archive_and_member
    return _SEPARATOR.join((archive, " ".join(map(str, member)), location[len(archive) :]))


def _parse(location: str) -> _Place:
    if _SEPARATOR not in location:
        return _Place(location, [], location)
    file, written_numbers, name = location.split(_SEPARATOR, 2)
    numbers = list(map(int, written_numbers.split()))
    if len(numbers) == len(archives.Member._fields):
        return _Place(file, numbers, file + name)
    return _Place(file, numbers, name or file)


def file_of(location: str) -> str:
    """Returns the file on disk that holds the bytes at `location`."""
    return resolve_zip_path(location).partition(_SEPARATOR)[0]


def container_of(location: str) -> str:
    """Returns the file in which `location` is a place, or "" if `location` is a path."""
    file, separator, _ = location.partition(_SEPARATOR)
    return file if separator else ""


def offset_of(location: str) -> int:
    """Returns the byte of its container at which `location`, which must be a place, starts."""
    return _parse(location).numbers[0]


def name_of(location: str) -> str:
    """Returns what messages call `location`."""
    return _parse(location).name


def read(location: str) -> bytes:
    """Returns the bytes at `location`. It opens the file anew, so threads and workers share no position."""
    file, numbers, name = _parse(resolve_zip_path(location))
    if len(numbers) == len(archives.Member._fields):
        return archives.read_member(file, archives.Member(*numbers), name)
    with open(file, "rb") as stream:  # noqa: PTH123 (a Path for each image would be slower)
        if not numbers:
            return stream.read()
        offset, size = numbers
        stream.seek(offset)
        content = stream.read(size)
    if len(content) < size:
        raise UserError(f"{file} is cut off before the end of {name}.")
    return content


def file_stamps(locations: Iterable[str]) -> Iterator[str]:
    """Yields the `file_stamp` of the file behind each of the `locations`. A container is asked only once."""
    container_stamps: dict[str, str] = {}
    for location in locations:
        file, separator, _ = resolve_zip_path(location).partition(_SEPARATOR)
        try:
            stamp = container_stamps.get(file) or file_stamp(file)
        except OSError:  # Reading the file will give the cause.
            stamp = "unknown"
        if separator:
            container_stamps[file] = stamp
        yield stamp
