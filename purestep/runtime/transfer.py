from purestep.runtime.devices import to_device as to_device  # SHIM
