"""Moved."""

from purestep.models.text_decoder import Decoder as Decoder  # SHIM
from purestep.models.text_decoder import Memory as Memory  # SHIM
from purestep.models.text_decoder import TextDecoder as TextDecoder  # SHIM
