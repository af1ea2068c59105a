"""Moved."""

from purestep.models.pretrained.introspection import image_features as image_features  # SHIM
from purestep.models.pretrained.introspection import vision_tower_names as vision_tower_names  # SHIM
from purestep.models.pretrained.introspection import without_pixels as without_pixels  # SHIM
