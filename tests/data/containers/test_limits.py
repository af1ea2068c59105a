"""Data past any sensible size is refused by a stated limit, in little memory."""

import subprocess
import sys
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.containers.writers import write_zip
from tests.support import refused

# The libraries' own threads and pools reserve address space, so the peak is measured and not capped.
_INSPECT = """
import sys
from pathlib import Path
from purestep.main import main
status = main(["inspect", sys.argv[1]])
print(status, Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


def long_line(folder):
    archive = zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("captions.csv", "w") as file:
        for _ in range(300):
            file.write(b"a" * 1_000_000)
    return folder / "a.zip"


def deep_path(folder):
    return write_zip(folder / "a.zip", [("a/" * 30_000 + "captions.csv", b"image,caption\n")])


def repeated_captions(count, length):
    def write(folder):
        captions = pa.DictionaryArray.from_arrays(pa.array([0] * count), pa.array(["a" * length]))
        table = pa.table({"image": ["a.png"] * count, "caption": captions})
        pq.write_table(table, folder / "a.parquet", compression="zstd", store_schema=False)
        assert (folder / "a.parquet").stat().st_size < 20_000
        return folder / "a.parquet"

    return write


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("write", "limit"),
    [
        (long_line, "limit of 100 times its own size"),
        (deep_path, "limit of 100 folders"),
        (repeated_captions(1000, 10_000_000), "limit of 100 times its own size"),
    ],
)
def test_a_small_file_that_stands_for_too_much(tmp_path, write, limit):
    command = [sys.executable, "-c", _INSPECT, write(tmp_path)]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    status, kilobytes = map(int, ran.stdout.split())
    assert status == 2 and limit in ran.stderr
    assert kilobytes < 1_000_000  # Importing `datasets`, and with it torch, takes 600 MB.


def test_a_row_of_parquet_is_held_to_the_limit_of_a_line(tmp_path):
    file = repeated_captions(2, 2_000_000)(tmp_path)
    assert "row 1 is longer than the limit of 1,000,000 characters" in refused("inspect", file)
