"""A cache never answers for other inputs, and `purestep cache` deletes only what is its own and unused."""

import errno
import hashlib
import itertools
import json
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest

from purestep.data.containers import parquet_and_arrow, tar_files
from purestep.data.images import bottom_up_tsv
from purestep.utils.derived_files import file_digest
from tests import formats
from tests.data.containers.writers import SAMPLES, WRITERS
from tests.support import cli, contents, finish, refused, spawn

KEY = "0123456789abcdef" * 2


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run_elsewhere(*arguments):
    """Runs a command in another process, which holds nothing once it has ended."""
    ran = finish(spawn(*arguments, "--json"))
    assert ran.status == 0, ran.err
    return ran.json


def put(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("content")
    return file


def write_origin(kind, folder, count=7):
    if kind == "tsv":
        folder.mkdir(exist_ok=True)
        formats.write_tsv(folder / "features.tsv", range(count))
        return folder / "features.tsv"
    shutil.rmtree(folder, ignore_errors=True)
    return next(WRITERS[kind](folder, SAMPLES[:count], 10).rglob("*.*"))


DERIVERS = {
    "Parquet": (parquet_and_arrow, "_write_index"),
    "tar files": (tar_files, "_write_index"),
    "tsv": (bottom_up_tsv, "_scan_lines"),
}


def derived_files(cache):
    return {*cache.glob("containers/*/*"), *cache.glob("indexes/*/*")}


@pytest.mark.parametrize("kind", DERIVERS)
def test_chmod_touch_and_rename_derive_nothing_anew(kind, cache, tmp_path):
    file = write_origin(kind, tmp_path / "data")
    cli("inspect", file)
    (entry,) = derived_files(cache)
    with mock.patch.object(*DERIVERS[kind], side_effect=AssertionError):
        with mock.patch("hashlib.file_digest", side_effect=AssertionError):
            cli("inspect", file)
        file.chmod(0o600)
        file.touch()
        cli("inspect", file)
        cli("inspect", file.rename(tmp_path / f"renamed{file.suffix}"))
    assert derived_files(cache) == {entry}


@pytest.mark.parametrize("kind", DERIVERS)
def test_a_file_that_is_rewritten_while_it_is_read_leaves_no_entry(kind, cache, tmp_path):
    file, derive = write_origin(kind, tmp_path / "data"), getattr(*DERIVERS[kind])

    counts = itertools.cycle([5, 6])  # A reader may try again.

    def rewriting(*arguments):
        write_origin(kind, tmp_path / "data", next(counts))
        return derive(*arguments)

    with mock.patch.object(*DERIVERS[kind], rewriting):
        assert f"{file} was rewritten" in refused("inspect", file)
    assert not derived_files(cache)


# These use tar files, whose index is kept like a copy of Parquet, but needs no slow import in a new process.
def test_new_content_replaces_an_index_unless_it_is_in_use(cache, tmp_path):
    run_elsewhere("inspect", write_origin("tar files", tmp_path / "data", 5))
    (outdated,) = derived_files(cache)
    cli("inspect", write_origin("tar files", tmp_path / "data", 6))  # This process goes on holding its index.
    (in_use,) = derived_files(cache)
    assert in_use != outdated
    run_elsewhere("inspect", write_origin("tar files", tmp_path / "data", 7))
    assert len(derived_files(cache)) == 2 and in_use.exists()
    run_elsewhere("cache", "--prune")
    assert derived_files(cache) == {in_use}


def test_a_launch_removes_what_a_killed_writer_has_left(cache, tmp_path):
    file = write_origin("tar files", tmp_path / "data")
    run_elsewhere("inspect", file)
    (index,) = derived_files(cache)
    index.rename(index.with_name(f".{index.name}.{KEY[:16]}.partial"))
    cli("inspect", file)
    assert derived_files(cache) == {index}


@contextmanager
def holding_process(file):
    code = "import sys, time; from purestep.main import main; main(sys.argv[1:]); time.sleep(240)"
    with spawn("inspect", file, "--json", program=("-c", code)) as process:
        try:
            assert "error" not in json.loads(process.stdout.readline())
            yield
        finally:
            process.kill()


def test_a_killed_process_holds_nothing(cache, tmp_path):
    with holding_process(write_origin("tar files", tmp_path / "data")):
        (index,) = derived_files(cache)
        being_written = put(index.with_name(f".{index.name}.{KEY[:16]}.partial"))
        assert "in use" in cli("cache").out
        assert "Removed nothing" in cli("cache", "--prune").out
        assert index.exists() and being_written.exists()
    assert "--prune would remove" in cli("cache").out and index.exists()
    assert cli("cache", "--prune", "--json").json["entries"] == []
    assert not list(cache.glob("*/*"))


def test_prune_deletes_only_what_purestep_has_made(cache, tmp_path):
    foreign = [
        "notes.txt", ".draft.partial", f"outputs/report.{KEY}", f"trusted/{KEY}", "features/train.npy",
        f"features/{KEY}.npy", f"features/{KEY}/notes.txt", f"features/mine/{KEY}.npy", "indexes/a.json",
        "containers/image.tar", "digests/.mine.partial", f"other/{KEY}/{KEY}.npy",
    ]  # fmt: skip
    for name in foreign:
        put(cache / name)
    linked = put(tmp_path / "linked" / f"{KEY}.npy")
    (cache / "features" / KEY[::-1]).symlink_to(linked.parent)
    before = contents(cache)
    made = [
        f"containers/{KEY[:16]}/{KEY[:16]}.arrow", f"containers/{KEY}/.{KEY}.jsonl.{KEY[:16]}.partial",
        f"features/{KEY}/{KEY}.npy", f"features/{KEY}/01/{KEY[:16]}.safetensors", f"indexes/{KEY * 2}.json",
        f"digests/{KEY}.json", f"digests/.{KEY}.json.{KEY[:16]}.partial",
    ]  # fmt: skip
    for name in made:
        put(cache / name)
    removed = cli("cache", "--prune", "--json").json["removed"]
    assert sum(entry["bytes"] for entry in removed) == len(made) * len("content")
    assert contents(cache) == before | {".purestep.lock": b""} and linked.exists()


def test_a_cache_that_does_not_exist_is_empty(cache):
    assert "holds nothing" in cli("cache", "--prune").out
    assert not cache.exists()


def test_without_locks_the_cache_works_and_is_not_pruned(cache, tmp_path):
    with mock.patch("fcntl.lockf", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
        cli("inspect", write_origin("tar files", tmp_path / "data"))
        assert {entry["in_use"] for entry in cli("cache", "--json").json["entries"]} == {None}
        assert "a file system with locks" in refused("cache", "--prune")
    assert derived_files(cache)


def test_a_digest_follows_the_content_and_survives_a_damaged_memo(cache, tmp_path):
    file = put(tmp_path / "weights.pt")
    assert file_digest(file, cache) == hashlib.sha256(b"content").hexdigest()
    file.write_bytes(b"other content")
    assert file_digest(file, cache) == hashlib.sha256(b"other content").hexdigest()
    (memo,) = cache.glob("digests/*")
    memo.write_text("[1")
    assert file_digest(file, cache) == hashlib.sha256(b"other content").hexdigest()
