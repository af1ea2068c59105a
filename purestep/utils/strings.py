"""Moved."""

from purestep.utils.packed_strings import PackedStrings

Strings = PackedStrings  # SHIM
