"""Moved."""

from purestep.data.images.file_search import IMAGE_SUFFIXES as IMAGE_SUFFIXES  # SHIM
from purestep.data.images.file_search import SEARCH_DEPTH as SEARCH_DEPTH  # SHIM
from purestep.data.images.file_search import FileFinder, list_input_files
from purestep.data.images.file_search import files_below as files_below  # SHIM
from purestep.data.images.file_search import trailing_number as trailing_number  # SHIM

Finder = FileFinder  # SHIM
expand = list_input_files  # SHIM
