"""Moved."""

from purestep.utils.reprs import find_quoted_texts as find_quoted_texts  # SHIM
from purestep.utils.reprs import has_hidden_text as has_hidden_text  # SHIM
from purestep.utils.reprs import hide_text as hide_text  # SHIM
