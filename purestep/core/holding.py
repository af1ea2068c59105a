"""Former names."""

from purestep.core.weight_lending import WeightLender

Holder = WeightLender  # SHIM
