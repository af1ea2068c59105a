"""Moved."""

from purestep.models.vlbert import MaskAttention as MaskAttention  # SHIM
from purestep.models.vlbert import SpatialBranch as SpatialBranch  # SHIM
