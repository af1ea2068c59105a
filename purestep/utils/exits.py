"""Moved."""

from purestep.utils.console import describe_error
from purestep.utils.console import exit_status as exit_status  # SHIM
from purestep.utils.console import log_to_standard_error as log_to_standard_error  # SHIM
from purestep.utils.errors import Stopped as Stopped  # SHIM

message_of = describe_error  # SHIM
