"""Opens one file as a table, whether it is text, a workbook or a file of `datasets`."""

from functools import partial
from pathlib import Path

from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table
from purestep.utils.errors import require
from purestep.utils.files import cache_dir

_FORMATS = {".parquet": "parquet", ".arrow": "datasets"}


def open_table(file: Path, plan: Plan) -> Table:
    if file.suffix.lower() not in _FORMATS:
        return Table.read(file, plan)
    from purestep.data.containers.hub_formats import indexed_rows  # Its imports would slow `score` down.

    require(file.is_file(), f"{file} doesn't exist, or lies in a zip file, which has to be unpacked.")
    plan.files[file], plan.format = "", _FORMATS[file.suffix.lower()]
    return Table(file, plan.format, plan, objects=partial(indexed_rows, file, file.name, cache_dir()))
