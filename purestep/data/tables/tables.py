"""Moved."""

from purestep.data.tables.columns import Objects as Objects  # SHIM
from purestep.data.tables.json_rows import json_items as json_items  # SHIM
from purestep.data.tables.table import Table as Table  # SHIM
