"""Moved."""

from purestep.models.region_features import box_geometry as box_geometry  # SHIM
from purestep.models.region_features import coverage as coverage  # SHIM
from purestep.models.region_features import grid_of as grid_of  # SHIM
from purestep.models.region_features import roi_means as roi_means  # SHIM
