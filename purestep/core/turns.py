"""Former names."""

from purestep.core.model_parts import combine_part_optimizers
from purestep.core.model_parts import update_part as update_part  # SHIM

by_part = combine_part_optimizers  # SHIM
