"""Moved."""

from purestep.data.formats.prediction_files import holds_answers as holds_answers  # SHIM
from purestep.data.formats.prediction_files import paired_answers as paired_answers  # SHIM
from purestep.data.formats.prediction_files import paired_captions as paired_captions  # SHIM
