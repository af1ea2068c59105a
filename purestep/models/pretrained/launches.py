"""Moved."""

from purestep.models.pretrained.host_overhead import skip_lora_casts_ as skip_lora_casts_  # SHIM
from purestep.models.pretrained.host_overhead import use_fewer_kernels

with_fewer_kernels = use_fewer_kernels  # SHIM
