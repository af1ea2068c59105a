"""Moved."""

from purestep.data.images.image_checks import find_readable_files

screened = find_readable_files  # SHIM
