"""Moved."""

from purestep.tasks.generative.vlm_policy_gradient import VlmPolicyGradient as VlmPolicyGradient  # SHIM
