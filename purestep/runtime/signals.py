"""SIGTERM, SIGUSR1 and Ctrl-C: at once during set-up, and between two steps during training."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from purestep.utils.exits import Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


def stopped_by(number: int, detail: str = "") -> Stopped:
    return Stopped(
        f"Stopped by {signal.Signals(number).name}{detail}. The same command resumes.", 128 + number
    )


class Signals:
    """`received` is the number of a signal that came while they were deferred, or 0."""

    def __init__(self) -> None:
        self.received = 0
        self._deferred = False

    def _handle(self, number: int, frame: object) -> None:
        pressed_twice = number == self.received == signal.SIGINT
        if pressed_twice or not self._deferred:
            raise stopped_by(number)
        self.received = number

    @contextmanager
    def installed(self) -> Iterator["Signals"]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS if in_main_thread}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False
