from purestep.replay.past_step import PastStep as PastStep  # SHIM
from purestep.replay.past_step import look_inside as look_inside  # SHIM
from purestep.replay.past_step import past_step as past_step  # SHIM
from purestep.replay.past_step import trace_step as trace_step  # SHIM
