"""Moved."""

from purestep.data.tables.table import Objects as Objects  # SHIM
from purestep.data.tables.table import Table as Table  # SHIM
from purestep.data.tables.table import json_items as json_items  # SHIM
