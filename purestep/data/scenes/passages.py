"""Moved."""

from purestep.data.scenes.scene_items import passage_row as passage_row  # SHIM
