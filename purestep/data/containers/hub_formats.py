"""Moved."""

from purestep.data.containers.parquet_and_arrow import read_parquet_or_arrow

indexed_rows = read_parquet_or_arrow  # SHIM
