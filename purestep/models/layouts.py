"""Moved."""

from purestep.models.checkpoint_layouts import BACKBONE_LAYOUTS as BACKBONE_LAYOUTS  # SHIM
from purestep.models.checkpoint_layouts import CLASSIFIER_LAYOUTS as CLASSIFIER_LAYOUTS  # SHIM
from purestep.models.checkpoint_layouts import VIRTEX_LAYOUTS as VIRTEX_LAYOUTS  # SHIM
from purestep.models.checkpoint_layouts import VLBERT_LAYOUTS as VLBERT_LAYOUTS  # SHIM
from purestep.models.checkpoint_layouts import convert_to_torchvision

for_torchvision = convert_to_torchvision  # SHIM
