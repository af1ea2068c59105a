"""Says in one string where an image's bytes lie, so that any process can read them without an index.

A location is a path, which may lead into a zip file, or a file with a place in it and a name for messages.
"""

from collections.abc import Iterable, Iterator

from purestep.utils import archives
from purestep.utils.errors import UserError
from purestep.utils.files import file_stamp

_SEPARATOR = "\0"  # No path holds it.


def span(file: str, offset: int, size: int, name: str) -> str:
    return f"{file}{_SEPARATOR}{offset} {size}{_SEPARATOR}{name}"


def direct(path: str) -> str:
    """A path into a zip file becomes a place in that file. Any other location stays as it is."""
    if _SEPARATOR in path or not (found := archives.find_member(path)):
        return path
    archive, member = found
    return _SEPARATOR.join((archive, " ".join(map(str, member)), path[len(archive) :]))


def file_of(location: str) -> str:
    """Returns the file on disk that holds a location's bytes."""
    return direct(location).partition(_SEPARATOR)[0]


def container_of(location: str) -> str:
    """Returns the file in which a `direct` location is a place, or nothing if it is a file of its own."""
    file, separator, _ = location.partition(_SEPARATOR)
    return file if separator else ""


def name_of(location: str) -> str:
    if _SEPARATOR not in location:
        return location
    file, place, name = location.split(_SEPARATOR, 2)
    return file + name if place.count(" ") > 1 else name


def read(location: str) -> bytes:
    """Each call opens the file anew, so threads and forked workers share no position in it."""
    file, _, rest = direct(location).partition(_SEPARATOR)
    place = [int(number) for number in rest.partition(_SEPARATOR)[0].split()]
    if len(place) > 2:
        return archives.read_member(file, archives.Member(*place), name_of(location))
    offset, size = place or (0, -1)
    with open(file, "rb") as opened:
        if offset:
            opened.seek(offset)
        content = opened.read(size)
    if len(content) < size:
        raise UserError(f"{file} is cut off before the end of {name_of(location)}.")
    return content


def stamps(locations: Iterable[str]) -> Iterator[str]:
    """Each changes whenever its location's file is written. A container is asked only once."""
    known: dict[str, str] = {}
    for location in locations:
        file, inside, _ = direct(location).partition(_SEPARATOR)
        try:
            stamp = known.get(file) or file_stamp(file)
        except OSError:  # Reading it will give the cause.
            stamp = "unknown"
        if inside:
            known[file] = stamp
        yield stamp
