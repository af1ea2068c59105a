"""Moved."""

from purestep.data.images.file_watch import FileWatch as FileWatch  # SHIM
