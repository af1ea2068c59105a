"""Nothing needs this any more."""

from contextlib import nullcontext

unwatched = nullcontext  # TEMP
