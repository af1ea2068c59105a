"""Moved."""

from purestep.tasks.generative.vlm_cross_entropy import VlmCrossEntropy as VlmCrossEntropy  # SHIM
