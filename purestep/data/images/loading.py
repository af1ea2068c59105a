"""Moved."""

from purestep.data.images.image_files import ImageFiles as ImageFiles  # SHIM
from purestep.data.images.image_files import Images as Images  # SHIM
from purestep.data.images.png import png_bytes as png_bytes  # SHIM
from purestep.data.images.png import write_png as write_png  # SHIM
