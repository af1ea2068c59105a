"""Former names."""

from purestep.core.conditional_updates import assign_if_ as assign_if_  # SHIM
from purestep.core.conditional_updates import lerp_if_ as lerp_if_  # SHIM
from purestep.core.conditional_updates import update_if_ as update_if_  # SHIM
