import shutil
from pathlib import Path

import pytest

from support import models
from support.hub import serving_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path / "hub", monkeypatch) as running:
        yield running


@pytest.fixture
def folder(tiny, tmp_path):
    """A model that the test may change."""
    return Path(shutil.copytree(tiny("llama"), tmp_path / "model"))


@pytest.fixture(scope="session")
def sharded(tmp_path_factory):
    return Path(models.save(models.make_model("llama"), tmp_path_factory.mktemp("sharded"), max_shard_size="200KB"))
