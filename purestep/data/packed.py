"""Moved."""

from purestep.data.packed_split import Split as Split  # SHIM
