"""Moved."""

from purestep.tasks.common.feature_cache import cache_features, serialize_weights

filled_cache = cache_features  # SHIM
serialized = serialize_weights  # SHIM
