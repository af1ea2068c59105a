"""Moved."""

from purestep.models.caption_model import BicaptionModel as BicaptionModel  # SHIM
from purestep.models.caption_model import CaptionModel as CaptionModel  # SHIM
