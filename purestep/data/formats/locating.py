"""Moved."""

from purestep.data.image_lookup import locate as locate  # SHIM
