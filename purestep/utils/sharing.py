"""Moved."""

from purestep.utils.work_queue import divide_work, use_store

through = use_store  # SHIM
shared = divide_work  # SHIM
