"""What a command tells its terminal: its log and, if it fails, a message and an exit status."""

import logging

from purestep.utils.errors import Stopped, UserError
from purestep.utils.os_errors import explain_os_error
from purestep.utils.user_code import find_error_in_user_code


def describe_error(error: BaseException) -> str:
    """Returns the message that the user is shown for `error`."""
    return explain_os_error(error) if isinstance(error, OSError) else str(error)


def exit_status(error: BaseException) -> int:
    """Returns the exit status of a command that ends with `error`: 2 for a user's mistake, 1 for a bug.

    An error of the operating system counts as a mistake in the input, unless the user's own code has met it.
    `Stopped` brings its own status.
    """
    if isinstance(error, OSError):
        return 2 if error.errno and not find_error_in_user_code(error) else 1
    if isinstance(error, Stopped):
        return error.status
    return 2 if isinstance(error, UserError) else 1


def log_to_standard_error() -> None:
    """Sends purestep's log to standard error. A warning is shown once, however often its fault is met."""
    shown_warnings: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        was_shown = record.getMessage() in shown_warnings
        shown_warnings.add(record.getMessage())
        return not was_shown

    handler = logging.StreamHandler()
    handler.addFilter(is_new)
    log = logging.getLogger("purestep")
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)
