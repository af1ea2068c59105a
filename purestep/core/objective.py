"""Former names."""

from purestep.core.shard_loss import LossFn as LossFn  # SHIM
from purestep.core.shard_loss import as_loss as as_loss  # SHIM
from purestep.core.shard_loss import is_scalar as is_scalar  # SHIM
from purestep.core.shard_loss import squeeze_to_scalar
from purestep.core.shard_loss import takes_step as takes_step  # SHIM

squeezed = squeeze_to_scalar  # SHIM
