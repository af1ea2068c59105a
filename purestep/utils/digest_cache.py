"""Moved."""

from purestep.utils.derived_files import file_digest as file_digest  # SHIM
