"""Moved."""

from purestep.models.caption_decoding import Alphabet as Alphabet  # SHIM
from purestep.models.caption_decoding import Decoding as Decoding  # SHIM
from purestep.models.caption_decoding import sample as sample  # SHIM
