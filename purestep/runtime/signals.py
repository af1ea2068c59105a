"""Stops a run on SIGTERM, SIGUSR1 or Ctrl-C: at once during set-up, and between steps during training."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from purestep.utils.errors import Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


def make_stop_error(number: int, detail: str = "") -> Stopped:
    """Returns the exception that ends a command on the signal `number`. `detail` follows its name."""
    return Stopped(
        f"Stopped by {signal.Signals(number).name}{detail}. The same command resumes.", 128 + number
    )


class Signals:
    """The handler of the signals that stop a run.

    Attributes:
        received: the number of a signal that came while they were deferred, or 0.

    Example:
        >>> with Signals().install() as signals, signals.defer():
        ...     signal.raise_signal(signal.SIGTERM)
        >>> signals.received == signal.SIGTERM
        True
    """

    def __init__(self) -> None:
        self.received = 0
        self._deferred = False

    def _handle(self, number: int, frame: object) -> None:
        pressed_twice = number == self.received == signal.SIGINT
        if pressed_twice or not self._deferred:
            raise make_stop_error(number)
        self.received = number

    @contextmanager
    def install(self) -> Iterator["Signals"]:
        """Handles the signals for the length of a `with` block, in which each raises `Stopped`."""
        before = {}
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            before = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def defer(self) -> Iterator[None]:
        """Within a `with` block, only notes a signal in `received`. A second Ctrl-C still stops at once."""
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False
