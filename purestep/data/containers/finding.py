"""Moved."""

from purestep.data.containers.detection import find_container as find_container  # SHIM
