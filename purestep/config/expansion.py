from purestep.config.expansion_limits import OverLimit as OverLimit  # SHIM
