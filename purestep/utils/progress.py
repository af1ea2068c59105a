"""Progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import logging
import sys
import time

from tqdm import tqdm

log = logging.getLogger("purestep")

_SECONDS_BETWEEN_LINES = 15
_SPARE_COLUMNS = 2  # The count and the rate may grow before the next report.
_BAR = "{desc} {n_fmt}/{total_fmt} |{bar:8}| {rate_noinv_fmt}, {remaining} left{postfix}"


class Progress:
    """The progress of one piece of work. It is silent for short work, and where the log is turned down.

    Args:
        title: what the work is called.
        total: how many units there are to do.
        unit: their name in the plural, such as "images".
        done: how many of them were done before, as in a resumed run.

    Example:
        >>> with Progress("checking images", total=3, unit="images") as progress:
        ...     for _ in range(3):
        ...         progress.advance()
    """

    def __init__(self, title: str, total: int, unit: str, done: int = 0) -> None:
        self._title = title
        self._total = total
        self._unit = unit
        self._done_before = done
        self._done = done
        self._start_time = time.monotonic()
        self._last_line_time = self._start_time
        self._bar = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            self._bar = tqdm(
                desc=title, total=total, initial=done, unit=f" {unit}", bar_format=_BAR,
                delay=1, leave=False, dynamic_ncols=True,
            )  # fmt: skip

    def advance(self, amount: int = 1) -> None:
        """Counts `amount` more units as done."""
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif time.monotonic() - self._last_line_time > _SECONDS_BETWEEN_LINES:
            self.report("")

    def report(self, detail: str) -> None:
        """Shows `detail`, whose parts are divided by two spaces, after the bar or in a line of the log."""
        if self._bar is not None:
            self._bar.set_postfix_str(_fit_after_bar(self._bar, detail.split("  ")), refresh=False)
            return
        self._last_line_time = time.monotonic()
        line = f"{self._title} {self._done}/{self._total}"
        if self._done > self._done_before:
            rate = (self._done - self._done_before) / (self._last_line_time - self._start_time)
            left = tqdm.format_interval((self._total - self._done) / rate)
            line += f"  {rate:.3g} {self._unit}/s  {left} left"
        log.info(f"{line}  {detail}".rstrip())

    def say(self, line: str) -> None:
        """Logs a `line` that stays, above the bar if there is one."""
        if self._bar is None:
            log.info(line)
            return
        with tqdm.external_write_mode(sys.stderr):
            log.info(line)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _fit_after_bar(bar: tqdm, parts: list[str]) -> str:
    """Joins as many of the first parts as fit whole on the bar's line, since half a number misleads."""
    fields = bar.format_dict
    bar_width = len(tqdm.format_meter(**fields | {"ncols": None, "postfix": None}))
    room = (fields["ncols"] or 80) - bar_width - _SPARE_COLUMNS
    shown = []
    for part in parts:
        room -= len(", ") + len(part)
        if room < 0:
            break
        shown.append(part)
    return ", ".join(shown)
