"""Moved."""

from purestep.models.caption_decoding import Alphabet as Alphabet  # SHIM
from purestep.models.caption_decoding import Decoding as Decoding  # SHIM
from purestep.models.caption_decoding import sample_captions

sample = sample_captions  # SHIM
