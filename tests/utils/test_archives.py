"""Zip files as folders, and the limit on what is unpacked."""

import gzip
import os
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import pytest

from purestep.utils import archives
from purestep.utils.errors import UserError
from tests.data.containers.writers import write_zip


def patch_directory(path, offset, value):
    """Overwrites a field of the first member's entry in the zip file's directory."""
    content = bytearray(path.read_bytes())
    start = content.index(b"PK\1\2") + offset
    content[start : start + len(value)] = value
    path.write_bytes(content)


def test_a_zip_file_is_a_folder_like_its_unpacked_self(tmp_path):
    members = {
        "set/a.txt": b"a",
        "set/deep/b.txt.gz": gzip.compress(b"b"),
        "__MACOSX/set/._a.txt": b"",
        "e/": b"",
    }
    packed = write_zip(tmp_path / "set.ZIP", members.items())
    with zipfile.ZipFile(packed) as archive:
        archive.extractall(tmp_path / "plain")
    for root in (packed, tmp_path / "plain"):
        assert archives.list_children(root) == [root / "e", root / "set"]
        assert archives.list_children(root / "set") == [root / "set/a.txt", root / "set/deep"]
        assert archives.list_children(root / "e") == []
        paths = [root / name for name in ("", "set/deep", "set/deep/../a.txt", "set/a")]
        assert list(map(archives.is_dir, paths)) == [True, True, False, False]
        assert list(map(archives.is_file, paths)) == [False, False, True, False]
        assert list(map(archives.exists, paths)) == [True, True, True, False]
        assert [archives.read_bytes(root / name) for name in list(members)[:2]] == [b"a", b"b"]
        with pytest.raises(UserError, match="set/a doesn't exist"):
            archives.read_bytes(root / "set/a")
    write_zip(packed, [("new.txt", b"new")])
    assert archives.list_children(packed) == [packed / "new.txt"]


def test_names_from_windows_and_macos(tmp_path):
    russian = zipfile.ZipInfo("CCC")
    russian.extra = struct.pack("<HHBI", 0x7075, 11, 1, zlib.crc32("кот".encode("cp866"))) + "кот".encode()
    path = write_zip(
        tmp_path / "a.zip", [("top\\in\\a", b"1"), ("AAAAA", b"2"), ("BBB", b"3"), (russian, b"4")]
    )
    content = path.read_bytes().replace(b"AAAAA", "été".encode()).replace(b"BBB", "für".encode("cp437"))
    path.write_bytes(content.replace(b"CCC", "кот".encode("cp866")))
    read = [archives.read_bytes(path / name) for name in ("top/in/a", "été", "für", "кот")]
    assert read == [b"1", b"2", b"3", b"4"]


def test_damage_is_named(tmp_path):
    path, text = tmp_path / "a.zip", bytes(range(256))
    whole = write_zip(path, [("a.txt", text)], zipfile.ZIP_STORED).read_bytes()
    for content in (b"", whole[:100], whole[:-5], whole.replace(b"ABC", b"ABD"), b"XX" + whole[2:]):
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"a\.zip.*damaged or cut off"):
            archives.read_bytes(path / "a.txt")
    path.write_bytes(whole)
    patch_directory(path, 8, b"\1")
    with pytest.raises(UserError, match=r"a\.txt: it is encrypted"):
        archives.read_bytes(path / "a.txt")
    with pytest.raises(UserError, match=r"bzip2.*Unpack"):
        archives.read_bytes(write_zip(tmp_path / "b.zip", [("a.txt", text)], zipfile.ZIP_BZIP2) / "a.txt")
    (tmp_path / "a.gz").write_bytes(gzip.compress(text)[:-9])
    with pytest.raises(UserError, match=r"a\.gz: it is damaged or cut off"):
        archives.read_bytes(tmp_path / "a.gz")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_member_that_is_read_by_its_place_is_verified(tmp_path, method):
    path = write_zip(tmp_path / "a.zip", [("a", b"abc" * 100), ("empty", b"")], method)
    assert archives.read_member(*archives.find_member(path / "empty"), "empty") == b""
    archive, member = archives.find_member(path / "a")
    assert archives.read_member(archive, member, "a") == b"abc" * 100
    for wrong in ({"crc": member.crc ^ 1}, {"size": 299}, {"size": 301}, {"offset": 1}, {"packed_size": 3}):
        with pytest.raises(UserError, match="a: it is damaged or cut off"):
            archives.read_member(archive, member._replace(**wrong), "a")


def test_the_limit_is_exact_and_long_content_comes_back_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 1000)
    monkeypatch.setattr(archives, "_KEPT_BYTES", 100)
    text = b"0123456789" * 100
    members = {"a": text, "a.gz": gzip.compress(text), "b": text + b"!", "b.gz": gzip.compress(text + b"!")}
    path = write_zip(tmp_path / "a.zip", members.items())
    assert archives.read_bytes(path / "a") == archives.read_bytes(path / "a.gz") == text
    for name in ("b", "b.gz"):
        with pytest.raises(UserError, match="unpacks to more than"):
            archives.read_bytes(path / name)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /dev/fd")
def test_gzip_from_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, gzip.compress(b"piped"))
    os.close(writing)
    assert archives.read_bytes(Path(f"/dev/fd/{reading}")) == b"piped"
    os.close(reading)


_READ_AND_MEASURE = """
import sys
from pathlib import Path
from purestep.utils import archives
try:
    archives.read_bytes(Path(sys.argv[1]))
except archives.UserError as error:
    print(error, Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("name", ["big.gz", "gzip.zip/big.gz", "lying.zip/big"])
def test_five_gib_are_refused_within_500_mb(tmp_path, name):
    packer = zlib.compressobj(wbits=-15)
    block = packer.compress(bytes(1 << 24)) + packer.flush(zlib.Z_FULL_FLUSH)
    deflated = block * 320 + packer.flush()
    gzipped = gzip.compress(b"")[:10] + deflated + bytes(8)  # Its last field says that it is empty.
    (tmp_path / "big.gz").write_bytes(gzipped)
    write_zip(tmp_path / "gzip.zip", [("big.gz", gzipped)])
    lying = write_zip(tmp_path / "lying.zip", [("big", deflated)], zipfile.ZIP_STORED)
    patch_directory(lying, 10, struct.pack("<H", zipfile.ZIP_DEFLATED))
    patch_directory(lying, 24, struct.pack("<I", 1 << 27))
    output = subprocess.check_output([sys.executable, "-c", _READ_AND_MEASURE, tmp_path / name], text=True)
    assert name in output and ("damaged" if "lying" in name else "limit of 100 times") in output
    assert int(output.split()[-1]) * 1024 < 500e6
