import json
import logging
from contextlib import nullcontext

import pytest

from shardstep.cluster.cli import main as cli

GREEDY = ["--temperature", "0"]


@pytest.fixture
def run(pool, tiny, tmp_path, monkeypatch, caplog):
    """The command, on the shared pool. Returns its exit code."""
    monkeypatch.setattr(cli, "_open_pool", lambda _: nullcontext(pool._driver))
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "shardstep")
    return lambda *arguments: cli.run(
        ["batch", "--model", tiny("llama"), "--max-tokens", "4", "--ignore-eos", *arguments]
    )


@pytest.fixture
def batch(run, tmp_path):
    """Greedy, from the content of a file to the exit code and the rows."""

    def run_on(content, *flags, source="in.jsonl", target="out.jsonl"):
        (tmp_path / source).write_bytes(content.encode() if isinstance(content, str) else content)
        code = run(source, target, *GREEDY, *flags)
        written = (tmp_path / target).read_bytes().splitlines() if (tmp_path / target).exists() else []
        return code, [json.loads(line) for line in written]

    return run_on
