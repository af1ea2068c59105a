from purestep.inference.load import load as load  # SHIM
