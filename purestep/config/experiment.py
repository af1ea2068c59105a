from purestep.stage import Experiment as Experiment  # SHIM
from purestep.stage import Wandb as Wandb  # SHIM
