"""Moved."""

from purestep.tasks.common.sequences import pad_rows

padded = pad_rows  # SHIM
