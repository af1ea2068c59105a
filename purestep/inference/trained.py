from purestep.inference.trained_model import TrainedModel

Trained = TrainedModel  # SHIM
