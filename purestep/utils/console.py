"""How the command line reports, and how it ends when it doesn't succeed."""

import logging

from purestep.utils.errors import UserError
from purestep.utils.os_errors import explained
from purestep.utils.user_code import users_error


class Stopped(BaseException):
    """The run ended early for a known reason. Like KeyboardInterrupt, it passes `except Exception`."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def message_of(error: BaseException) -> str:
    return explained(error) if isinstance(error, OSError) else str(error)


def exit_status(error: BaseException) -> int:
    """An error of the operating system is a mistake in the input, unless a user's own code has met it."""
    if isinstance(error, OSError):
        return 2 if error.errno and not users_error(error) else 1
    return error.status if isinstance(error, Stopped) else 2 if isinstance(error, UserError) else 1


def log_to_standard_error() -> None:
    log = logging.getLogger("purestep")
    handler, warned = logging.StreamHandler(), set()

    def is_new(record: logging.LogRecord) -> bool:
        """A command may come upon the same fault several times."""
        if record.levelno != logging.WARNING:
            return True
        known = record.getMessage() in warned
        warned.add(record.getMessage())
        return not known

    handler.addFilter(is_new)
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
