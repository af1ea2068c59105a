"""Moved."""

from purestep.data.formats.statement_formats import PREDICATES as PREDICATES  # SHIM
