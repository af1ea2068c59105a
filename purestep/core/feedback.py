"""Former names."""

from purestep.core.validation_controls import EarlyStopping as EarlyStopping  # SHIM
from purestep.core.validation_controls import Plateau as Plateau  # SHIM
