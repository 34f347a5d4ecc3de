"""Jobs with LoRA adapters."""

import json
from contextlib import nullcontext

import pytest

from shardstep.cluster.cli import main as cli
from support.adapters import save_adapter
from support.models import reference_greedy

PROMPT, FLAGS = list(range(30)), ("--adapter", "sql=lora")
ROW = json.dumps({"token_ids": PROMPT}) + "\n"


@pytest.fixture
def tuned(pool, tiny, tmp_path):
    """PEFT's model for the adapter that the shared pool has meanwhile."""
    folder, model = save_adapter(tiny("llama"), tmp_path / "lora")
    pool.load_adapter("sql", folder)
    yield model
    pool.unload_adapter("sql")


def test_a_job_resumes_only_with_the_adapter_that_it_began_with(batch, tuned, tiny, tmp_path, caplog):
    code, rows = batch(ROW, *FLAGS, "--use-adapter", "sql")
    assert (code, rows[0]["choices"][0]["token_ids"]) == (0, reference_greedy(tuned, PROMPT, 4))
    (tmp_path / "lora").rename(tmp_path / "moved")
    assert batch(ROW, "--adapter", "sql=moved", "--use-adapter", "sql") == (0, rows)
    save_adapter(tiny("llama"), tmp_path / "lora", seed=1)
    code, kept = batch(ROW, *FLAGS, "--use-adapter", "sql")
    assert code and kept == rows and "the adapter sql was" in caplog.text


def test_an_adapter_that_is_saved_again_during_the_start_ends_the_job(batch, tuned, pool, tiny, monkeypatch, caplog):
    def open_pool(_):
        save_adapter(tiny("llama"), "lora", seed=1)
        return nullcontext(pool._driver)

    monkeypatch.setattr(cli, "_open_pool", open_pool)
    code, rows = batch(ROW, *FLAGS)
    assert code and not rows and "the adapter sql changed" in caplog.text


def test_a_mistyped_adapter_is_never_answered_by_the_model_itself(batch, tuned, pool, caplog):
    for flags, cause in (((*FLAGS, "--use-adapter", "sq1"), "names 'sq1'"), (("--adapter", "a=none"), "adapter 'a'")):
        code, rows = batch(ROW, *flags)
        assert code and not rows and cause in caplog.text
    own = pool._driver.served_names[0]
    lines = "".join(
        json.dumps({"custom_id": name, "url": "/v1/completions", "body": {"model": name, "prompt": PROMPT}}) + "\n"
        for name in ("sql", own, "sq1")
    )
    *answered, mistyped = batch(lines, *FLAGS)[1]
    assert [row["response"]["body"]["model"] for row in answered] == ["sql", own]
    assert "no adapter 'sq1'" in mistyped["error"]["message"]
    rows = batch(lines, *FLAGS, "--use-adapter", "sql", target="default.jsonl")[1]
    assert rows[2]["response"]["body"]["model"] == "sql"
