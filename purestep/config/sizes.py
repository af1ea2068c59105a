from purestep.utils.size_limits import LIMITS as LIMITS  # SHIM
