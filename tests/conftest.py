import os
from functools import cache

import pytest

from support import models

for name in list(os.environ):
    if name.startswith("SHARDSTEP_") or name == "RAY_ADDRESS":
        del os.environ[name]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From the name of one of `FAMILIES` to the folder of its model."""

    @cache
    def folder(name):
        model_type, changes = models.FAMILIES[name]
        return models.save(models.make_model(model_type, **changes), tmp_path_factory.mktemp(name))

    return folder
