"""Brings what earlier releases have stored into today's form. No other package knows an earlier layout.

Each function takes something as it was read from a run or an export, and returns it as today's purestep would
have written it. Commands that only read do so in memory. A resume writes the results, with `run.json` last,
so each function must also accept what it has returned before.

| Release | Commit  | run.json | Checkpoints | export.json |
|---------|---------|----------|-------------|-------------|
| 0.1.0   | d4ec304 | 1        | 1           | 1           |
| 0.1.0   | ac4c443 | 1        | 1 or 2      | 1 or 2      |
| 0.2.0   |         | 3        | 3           | 3           |

A file that the first release lacks, such as `checksums.jsonl`, reads as one without entries.

`gin_files` migrates configurations, `stored_files` the other files that a release has written, and
`unrecorded` works out what it has not written.
"""

from purestep.store.migrations.gin_files import migrate_config, migrate_request
from purestep.store.migrations.stored_files import (
    migrate_asset_index,
    migrate_details,
    migrate_export_description,
    migrate_info,
    migrate_provenance,
    read_unmerged_arrays,
)
from purestep.store.migrations.unrecorded import (
    find_training_folders,
    implied_asset,
    implied_checks,
    reconstruct_stages,
    with_implied_encoding,
)
from purestep.store.migrations.versions import FORMAT_VERSION, is_outdated

__all__ = [
    "FORMAT_VERSION", "find_training_folders", "implied_asset", "implied_checks", "is_outdated",
    "migrate_asset_index", "migrate_config", "migrate_details", "migrate_export_description", "migrate_info",
    "migrate_provenance", "migrate_request", "read_unmerged_arrays", "reconstruct_stages",
    "with_implied_encoding",
]  # fmt: skip
