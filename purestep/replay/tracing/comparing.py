from purestep.replay.tracing.culprit import NO_OPERATOR as NO_OPERATOR  # SHIM
from purestep.replay.tracing.culprit import Culprit as Culprit  # SHIM
from purestep.replay.tracing.culprit import find_unrepeatable_operator

unrepeatable_operator = find_unrepeatable_operator  # SHIM
