from purestep.replay.tracing.culprit import NO_OPERATOR as NO_OPERATOR  # SHIM
from purestep.replay.tracing.culprit import Culprit as Culprit  # SHIM
from purestep.replay.tracing.culprit import unrepeatable_operator as unrepeatable_operator  # SHIM
