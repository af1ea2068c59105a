"""Moved."""

from purestep.data.image_lookup import locate_images

locate = locate_images  # SHIM
