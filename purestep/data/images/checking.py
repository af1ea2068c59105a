"""Moved."""

from purestep.data.images.image_checks import CHECK as CHECK  # SHIM
from purestep.data.images.image_checks import UNREADABLE as UNREADABLE  # SHIM
from purestep.data.images.image_checks import check_images as check_images  # SHIM
from purestep.data.images.image_checks import digests_or_causes
from purestep.data.images.image_checks import require_known_depth as require_known_depth  # SHIM

checksums = digests_or_causes  # SHIM
