"""Moved."""

from purestep.models.published_weights import explain_loading_errors
from purestep.models.published_weights import load_published as load_published  # SHIM
from purestep.models.published_weights import mark_as_encoder_ as mark_as_encoder_  # SHIM

fetching = explain_loading_errors  # SHIM
