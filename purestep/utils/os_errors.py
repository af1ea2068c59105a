"""Explains the operating system's errors, each with its remedy."""

import errno
import os
import re
from pathlib import Path

from purestep.utils.cache import cache_dir

_NO_ROOM = "Free some space there, or choose another disk."
_NO_PERMISSION = "Change its permissions, or choose another place."
_REMEDIES = {
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or choose another disk.",
    errno.EACCES: _NO_PERMISSION,
    errno.EPERM: _NO_PERMISSION,
    errno.EROFS: "Choose a place that is writable.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    errno.EIO: "Check the disk or the network file system.",
    errno.ESTALE: "Check the network file system.",
}
READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
# safetensors, tokenizers and TensorStore raise errors of their own, with the number in their text.
_NUMBER_IN_TEXT = re.compile(r"(?:os error |os_error_code='|OS error )(\d+)")


def error_number(error: BaseException | None) -> int | None:
    """Returns the errno behind `error`, or None if the operating system isn't its cause."""
    while error is not None:
        if isinstance(error, OSError) and error.errno:
            return error.errno
        if match := _NUMBER_IN_TEXT.search(str(error)):
            return int(match[1])
        error = error.__cause__
    return None


def cause_and_remedy(number: int, path: Path | None = None) -> str:
    """Returns a sentence on what the errno `number` means for `path`, and one on what to do, if known."""
    remedy = _REMEDIES.get(number, "")
    if path and path.absolute().is_relative_to(cache_dir().absolute()):
        remedy = "Set PURESTEP_CACHE to a folder that is writable and has room."
    return f"{os.strerror(number)}. {remedy}".rstrip()


def explain_os_error(error: OSError) -> str:
    """Returns a message with the path, the cause and the remedy, for an `error` that nothing has caught."""
    if not error.errno:
        return str(error)
    if not isinstance(error.filename, str | Path):
        return cause_and_remedy(error.errno)
    path = Path(error.filename)
    return f"{path}: {cause_and_remedy(error.errno, path)}"
