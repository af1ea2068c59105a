"""Moved."""

from purestep.models.pretrained.vision_tower import list_tower_parameters, remove_pixels, run_vision_tower

image_features = run_vision_tower  # SHIM
vision_tower_names = list_tower_parameters  # SHIM
without_pixels = remove_pixels  # SHIM
