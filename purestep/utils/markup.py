"""Moved."""

from purestep.utils.tables import latex_table as latex_table  # SHIM
from purestep.utils.tables import latex_text as latex_text  # SHIM
from purestep.utils.tables import markdown_table as markdown_table  # SHIM
from purestep.utils.tables import markdown_text as markdown_text  # SHIM
from purestep.utils.tables import plain_table as plain_table  # SHIM
