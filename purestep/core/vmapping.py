"""Former names."""

from purestep.core.vmap_support import is_transformed as is_transformed  # SHIM
from purestep.core.vmap_support import is_vmapped as is_vmapped  # SHIM
