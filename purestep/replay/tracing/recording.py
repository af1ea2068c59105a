from purestep.replay.tracing.recorder import record as record  # SHIM
from purestep.replay.tracing.recorder import tensor_hash as tensor_hash  # SHIM
