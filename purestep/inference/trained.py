from purestep.inference.trained_model import Trained as Trained  # SHIM
