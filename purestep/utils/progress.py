"""Progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import logging
import sys
import time
from contextlib import nullcontext
from itertools import accumulate

from tqdm import tqdm

log = logging.getLogger("purestep")

_SECONDS_BETWEEN_LINES = 15
_SPARE_COLUMNS = 2  # The count and the rate may grow before the next report.
_BAR = "{desc} {n_fmt}/{total_fmt} |{bar:8}| {rate_noinv_fmt}, {remaining} left{postfix}"


class Progress:
    """Silent for work that takes under a second, and where the log is turned down."""

    def __init__(self, title: str, total: int, unit: str, done: int = 0) -> None:
        self._title, self._total, self._unit, self._first, self._done = title, total, unit, done, done
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            self._bar = tqdm(
                desc=title, total=total, initial=done, unit=f" {unit}", bar_format=_BAR,
                delay=1, leave=False, dynamic_ncols=True,
            )  # fmt: skip

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.report("")

    def report(self, detail: str) -> None:
        """Two spaces divide `detail` into parts. A bar shows those that fit whole: half a number misleads."""
        if self._bar is not None:
            fields, details = self._bar.format_dict, detail.split("  ")
            taken = len(tqdm.format_meter(**fields | {"ncols": None, "postfix": None}))
            room = (fields["ncols"] or 80) - taken - _SPARE_COLUMNS
            ends = accumulate(len(each) + 2 for each in details)
            self._bar.set_postfix_str(", ".join(details[: sum(end <= room for end in ends)]), refresh=False)
            return
        self._last_line = time.monotonic()
        line = f"{self._title} {self._done}/{self._total}"
        if self._done > self._first:
            rate = (self._done - self._first) / (self._last_line - self._started)
            left = tqdm.format_interval((self._total - self._done) / rate)
            line += f"  {rate:.3g} {self._unit}/s  {left} left"
        log.info(f"{line}  {detail}".rstrip())

    def say(self, line: str) -> None:
        """Logs a line that stays, above the bar if there is one."""
        with tqdm.external_write_mode(sys.stderr) if self._bar is not None else nullcontext():
            log.info(line)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
