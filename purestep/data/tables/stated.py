"""Moved."""

from purestep.data.tables.reading_settings import SPLITS as SPLITS  # SHIM
from purestep.data.tables.reading_settings import ReadingSettings

Stated = ReadingSettings  # SHIM
