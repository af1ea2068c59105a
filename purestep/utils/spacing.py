"""Moved."""

from purestep.utils.words import SPACES as SPACES  # SHIM
from purestep.utils.words import text_rules as text_rules  # SHIM
