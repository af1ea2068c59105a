"""Moved."""

from purestep.models.region_features import (
    average_over_boxes,
    compute_cell_coverage,
    encode_box_geometry,
    extract_grid,
)

box_geometry = encode_box_geometry  # SHIM
coverage = compute_cell_coverage  # SHIM
grid_of = extract_grid  # SHIM
roi_means = average_over_boxes  # SHIM
