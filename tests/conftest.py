import gc
import os
from pathlib import Path

import pytest
import torch

from tests.fake_gpu import pretend_gpu
from tests.support import TOY, cli


@pytest.fixture(scope="session", autouse=True)
def _isolated_cache(tmp_path_factory):
    os.environ["PURESTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def _cheap_garbage_collection():
    """Keeps the collector from searching the libraries' millions of objects again and again."""
    gc.set_threshold(20_000)
    gc.freeze()


@pytest.fixture(autouse=True)
def _one_thread_and_one_seed():
    torch.set_num_threads(1)
    torch.manual_seed(0)  # A run from Python takes its seed from there.


@pytest.fixture
def gpu():
    """A stand-in, on which everything for the device "cuda" runs during the test."""
    with pretend_gpu() as stand_in:
        yield stand_in


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A finished run of the toy task. Tests must leave it as it is."""
    run = tmp_path_factory.mktemp("unbroken") / "run"
    cli(TOY, f"--workdir={run}")
    return run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("PURESTEP_DATA"):
        pytest.skip("PURESTEP_DATA doesn't name the folder of real data")
    return Path(os.environ["PURESTEP_DATA"])


@pytest.fixture(scope="session")
def hub():
    """Gives a Hugging Face model's name back once it is downloaded."""
    from huggingface_hub import snapshot_download

    def download(name):
        try:
            snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        except Exception as error:
            pytest.skip(f"{name} can't be downloaded: {error}")
        return name

    return download
