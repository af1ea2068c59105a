"""Moved."""

from purestep.tasks.generative.fast_path_probe import probe_model as probe_model  # SHIM
