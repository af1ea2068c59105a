"""Moved."""

from purestep.tasks.generative.example_preview import describe_first_example as describe_first_example  # SHIM
from purestep.tasks.generative.example_preview import format_example as format_example  # SHIM
