"""Moved."""

from purestep.scoring.ptb_tokenizer import tokenize as tokenize  # SHIM
