"""Moved."""

from purestep.tasks.generative.vlm import Vlm as Vlm  # SHIM
