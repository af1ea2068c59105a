from purestep.replay.tracing.operators import checksum_tensor, record_operators

record = record_operators  # SHIM
tensor_hash = checksum_tensor  # SHIM
