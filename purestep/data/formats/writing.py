"""Moved."""

from purestep.data.formats.row_files import write_image as write_image  # SHIM
from purestep.data.formats.row_files import write_rows as write_rows  # SHIM
