"""Moved."""

from purestep.data.formats.prediction_files import holds_answers as holds_answers  # SHIM
from purestep.data.formats.prediction_files import pair_answers, pair_captions

paired_answers = pair_answers  # SHIM
paired_captions = pair_captions  # SHIM
