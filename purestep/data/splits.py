"""Moved."""

from purestep.data.dataset import Data as Data  # SHIM
