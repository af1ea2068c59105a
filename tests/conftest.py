import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    os.environ["PURESTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("PURESTEP_DATA"):
        pytest.skip("PURESTEP_DATA doesn't name the folder of real data")
    return Path(os.environ["PURESTEP_DATA"])
