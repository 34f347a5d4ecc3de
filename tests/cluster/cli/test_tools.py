"""`bench`, `status --watch` and `--help`."""

import json
import subprocess
import sys

import pytest

from shardstep.cluster import client
from shardstep.cluster.cli import main as cli
from shardstep.cluster.cli import status
from shardstep.cluster.cli.bench import _percentiles
from support.clients import scrape

SMALL = ["--requests", "6", "--prompt-tokens", "9", "--max-tokens", "4"]


def test_bench_sends_what_it_says_at_each_rate(service, capsys):
    before = scrape(service)
    assert cli.run(["bench", "--server", service.address, *SMALL, "--rate", "inf,50", "--json"]) == 0
    runs, after = json.loads(capsys.readouterr().out), scrape(service)
    assert [(run["rate"], run["completed"], run["refused"]) for run in runs] == [(50, 6, 0), (None, 6, 0)]
    for run in runs:
        assert run["tokens_per_second"] == pytest.approx(4 * run["requests_per_second"])
        assert 0 < run["first_token"]["p50"] <= run["latency"]["p50"] <= run["latency"]["p99"]
    sent = [after[name] - before[name] for name in ("prompt_tokens_total", "completion_tokens_total")]
    assert sent == [13 * 9, 13 * 4]  # With one to warm up.


def test_bench_finds_its_own_rates_and_draws_them(server, capsys):
    assert cli.run(["bench", "--server", server, *SMALL]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[5].startswith("at once") and "output tokens a second" in "".join(lines[-3:])


def test_percentiles_are_by_nearest_rank():
    assert _percentiles(list(range(200, 0, -1))) == {"p50": 100, "p90": 180, "p99": 198}


def test_status_can_be_watched_until_ctrl_c(server, pool, capsys, monkeypatch):
    shown, report = [], status.report

    def counting(*arguments):
        shown.append(report(*arguments))
        if len(shown) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(status, "report", counting)
    monkeypatch.setattr(status, "_REFRESH_SECONDS", 0)
    assert cli.run(["status", "--server", server, "--watch"]) == 130
    assert capsys.readouterr().out.count(f" {pool.status().workers[1].pid} ") == 2


def test_help_has_examples_and_loads_nothing_heavy():
    script = """
import sys
from shardstep.cluster.cli.main import commands, run
for name in commands.commands:
    run([name, "--help"])
print({"torch", "ray", "transformers", "grpc", "numpy", "pydantic", "pyarrow"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.endswith("set()\n") and all(f"\n  shardstep {name} " in output for name in cli.commands.commands)


def test_a_wrong_key_in_a_config_file_gets_the_nearest_right_one(tmp_path, caplog):
    (tmp_path / "pool.yaml").write_text("max-que: 4")
    assert cli.run(["serve", "--config", str(tmp_path / "pool.yaml")]) == 2
    assert "Did you mean max_queue?" in caplog.text


@pytest.mark.parametrize(
    ("flag", "advice"), [("--tensor-parallel-size=2", "use --tp."), ("--tool-call-parser", "the model's files")]
)
def test_a_flag_of_vllms_gets_what_takes_its_place(flag, advice, capsys):
    assert cli.run(["serve", flag]) == 2
    assert advice in capsys.readouterr().err


def test_status_alone_asks_the_address_that_serve_has_by_default(server, monkeypatch, capsys):
    asked, connect = [], client.Client
    monkeypatch.setattr(client, "Client", lambda address: asked.append(address) or connect(server))
    assert cli.run(["status"]) == 0
    assert asked == ["127.0.0.1:50051"] and "serving" in capsys.readouterr().out


def test_the_model_may_be_the_first_argument_and_then_beats_the_variable(tiny, monkeypatch, capsys):
    monkeypatch.setenv("SHARDSTEP_MODEL", "elsewhere")
    assert cli.run(["plan", tiny("llama"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["model"] == tiny("llama")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *[([name, "one", "--model", "other"], "given twice") for name in ("serve", "plan", "bench")],
        (["bench", "one", "--server", "127.0.0.1:1"], "cannot go with --server"),
        (["generate", "a", "--json-schema", "missing.json"], "Cannot read the --json-schema file missing.json"),
    ],
)
def test_arguments_that_cannot_hold_are_refused_with_the_cause(arguments, cause, caplog):
    assert cli.run(arguments) == 2 and cause in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_may_be_a_file(server, tmp_path, capsys, encoding):
    (tmp_path / "schema.json").write_text(json.dumps({"const": "yes"}, indent=1), encoding)
    assert cli.run(["generate", "a", "--server", server, "--json-schema", str(tmp_path / "schema.json")]) == 0
    assert capsys.readouterr().out == '"yes"\n'
