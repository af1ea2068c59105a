"""A file's checksum is that of its bytes, however they are read, and a seal shows any change."""

import json

import pytest

from purestep.store.checksums import checksum_bytes, checksum_file, read_sealed, seal


@pytest.mark.parametrize("size", [None, 0, 5, (1 << 20) + 3, 1 << 22])
def test_a_file_has_the_checksum_of_its_bytes(size, tmp_path):
    content = bytes(range(251)) * 10_000
    (tmp_path / "file").write_bytes(content)
    expected = checksum_bytes(content[:size])
    assert checksum_file(tmp_path / "file", size) == expected
    assert checksum_file(tmp_path / "file", size, prefix=checksum_bytes(content[:size][:4])) == expected


def test_only_an_unchanged_sealed_file_is_read(tmp_path):
    file, fields = tmp_path / "sealed.json", {"step": 3, "ranking": [[1, 0.5]]}
    assert read_sealed(file) is None
    for changed in (seal(fields) | {"step": 4}, fields, [seal(fields)]):
        file.write_text(json.dumps(changed))
        assert read_sealed(file) is None
    file.write_text(json.dumps(seal(fields))[:-1])
    assert read_sealed(file) is None
    file.write_text(json.dumps(seal(fields)))
    assert read_sealed(file) == fields
