import pytest

from shardstep.engine.kernels.native.build import runnable_variants


def pytest_itemcollected(item):
    """The other native variants must first be compiled, and Triton's interpreter is slow."""
    backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
    if backend and backend not in (runnable_variants()[0].name, "sdpa", "eager"):
        item.add_marker(pytest.mark.slow)
