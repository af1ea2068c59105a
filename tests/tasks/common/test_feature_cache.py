"""Cached features never answer for other inputs or another encoder, and damage to them is noticed."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from PIL import Image

from purestep import UserError
from purestep.models import backbones
from purestep.tasks.common.feature_cache import FeatureCache, cache_features
from tests import shrunken
from tests.commands import bind, log_lines
from tests.support import cli, contents, finish, refused, spawn

ONE_STEP = bind("STEPS=1", "LOG_EVERY=1")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def make_setup(cache, rank=0, processes=1, barrier=lambda: None):
    """Returns as much of a `Setup` as the cache reads."""
    return SimpleNamespace(
        cache_dir=cache,
        environment={},
        stage=SimpleNamespace(cache_batch_size=16),
        reduce=SimpleNamespace(rank=rank, processes=processes),
        barrier=barrier,
    )


def test_it_survives_an_interruption_and_notices_an_edit(cache):
    digests = [str(index) for index in range(40)]
    computed = []

    def encode(indices):
        computed.append(indices.start)
        if len(computed) == 2:
            raise KeyboardInterrupt
        return torch.tensor(indices, dtype=torch.float32).reshape(-1, 1, 1)

    with pytest.raises(KeyboardInterrupt):
        cache_features(make_setup(cache), [b"encoder"], digests, encode, "train")
    cache_features(make_setup(cache), [b"encoder"], digests, encode, "train")
    edited = cache_features(make_setup(cache), [b"encoder"], [*digests[:-1], "edited"], encode, "train")
    assert computed == [0, 16, 16, 32, 32]
    assert [edited[index].item() for index in range(40)] == list(range(40))


def test_a_process_encodes_its_batches_first_and_then_those_that_its_machine_lacks(cache):
    events = []

    def encode(indices):
        events.append(indices)
        return torch.zeros(len(indices), 1, 1)

    setup = make_setup(cache, rank=1, processes=2, barrier=lambda: events.append("barrier"))
    cache_features(setup, [b"encoder"], [str(index) for index in range(40)], encode, "train")
    assert events == [range(16, 32), "barrier", range(16), range(32, 40)]


def test_any_flipped_byte_or_cut_is_noticed(tmp_path):
    cache = FeatureCache(tmp_path)
    chunk = cache.chunk_path("inputs")
    cache.write(chunk, [b"first", b"second"])
    whole = chunk.read_bytes()
    assert [cache.read(chunk, index) for index in range(2)] == [b"first", b"second"]
    for position, byte in enumerate(whole):
        for damaged in (whole[:position], whole[:position] + bytes([byte ^ 1]) + whole[position + 1 :]):
            chunk.write_bytes(damaged)
            with pytest.raises(UserError, match="corrupt"):
                for index in range(2):
                    cache.read(chunk, index)
    chunk.unlink()
    assert cache.try_read(chunk) is None


def train_fingerprints(flags, run):
    cli(*flags, *ONE_STEP, f"--workdir={run}")
    return log_lines(run, "fingerprints.jsonl")


def swap_two_words(model):
    description = json.loads((model / "tokenizer.json").read_text())
    vocabulary = description["model"]["vocab"]
    vocabulary["a"], vocabulary["red"] = vocabulary["red"], vocabulary["a"]
    (model / "tokenizer.json").write_text(json.dumps(description))


def change_the_activation(model):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))


@pytest.mark.parametrize("edit", [swap_two_words, change_the_activation])
def test_cached_text_follows_the_tokenizer_and_the_config(edit, tmp_path, monkeypatch):
    flags = shrunken.arguments("clip_lite_photos", tmp_path)
    before = train_fingerprints(flags, tmp_path / "before")
    edit(tmp_path / "bert")
    after = train_fingerprints(flags, tmp_path / "after")
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "empty"))
    assert before != after == train_fingerprints(flags, tmp_path / "fresh")


def test_cached_features_follow_the_backbones_code(tmp_path, monkeypatch):
    flags = shrunken.arguments("scst_photos", tmp_path)
    before = train_fingerprints(flags, tmp_path / "before")
    monkeypatch.setattr(backbones, "_last_hidden_state", lambda net, images: net(images)[0].tanh())
    after = train_fingerprints(flags, tmp_path / "after")
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "empty"))
    assert before != after == train_fingerprints(flags, tmp_path / "fresh")


def test_another_run_reuses_features_of_moved_data(cache, tmp_path):
    flags = shrunken.arguments("clip_lite_photos", tmp_path)
    train_fingerprints(flags, tmp_path / "first")
    stamps = {file: file.stat().st_mtime_ns for file in cache.glob("features/*/*/*")}
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    train_fingerprints([*flags, f"--data={moved}", *bind("adamw.learning_rate=0.1")], tmp_path / "second")
    assert stamps and stamps == {file: file.stat().st_mtime_ns for file in cache.glob("features/*/*/*")}


@pytest.mark.parametrize("experiment", ["scst_photos", "vlm_photos"])
def test_an_image_that_is_rewritten_while_features_fill_is_refused(experiment, tmp_path, monkeypatch):
    flags = shrunken.arguments(experiment, tmp_path)
    image = tmp_path / "data/images/train03.png"
    for_encoder = FeatureCache.for_encoder
    original = image.read_bytes()

    def rewriting(*arguments):
        Image.new("RGB", (48, 48), "red").save(image)
        return for_encoder(*arguments)

    with mock.patch.object(FeatureCache, "for_encoder", rewriting):
        assert f"{image} was rewritten" in refused(*flags, *ONE_STEP, f"--workdir={tmp_path / 'refused'}")

    def restoring(*arguments):  # A new stamp on the same content is no reason to stop.
        image.write_bytes(original)
        return for_encoder(*arguments)

    image.write_bytes(original)
    with mock.patch.object(FeatureCache, "for_encoder", restoring):
        later = train_fingerprints(flags, tmp_path / "later")
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "empty"))
    assert later == train_fingerprints(flags, tmp_path / "fresh")


@pytest.mark.parametrize("experiment", ["clip_lite_photos", "vlm_photos"])
def test_prune_keeps_the_features_that_a_live_process_uses(experiment, cache, tmp_path):
    cli(*shrunken.arguments(experiment, tmp_path), "--stop_after=1", f"--workdir={tmp_path / 'run'}")
    before = contents(cache / "features")
    assert before
    pruned = finish(spawn("cache", "--prune", "--json")).json
    assert not pruned["removed"] and all(entry["in_use"] for entry in pruned["entries"])
    assert contents(cache / "features") == before
    assert pruned["bytes"] == sum(file.stat().st_size for file in cache.glob("*/**/*.*"))
