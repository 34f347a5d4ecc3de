import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import compare
import shardstep

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tiny, tmp_path):
    target = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target"]
    subprocess.run([*install, target, ROOT], check=True)
    assert (target / "shardstep/proto/v1/generation.proto").is_file() and (target / "shardstep/py.typed").is_file()
    script = "import sys, shardstep.cluster.cli.main as cli; print(cli.__file__); cli.main()"
    arguments = ["generate", "a", "--model", tiny("llama"), "--max-tokens", "3", "--ignore-eos", "--logprobs", "0"]
    environment = os.environ | {"PYTHONPATH": f"{target}:{Path(pytest.__file__).parents[1]}"}
    output = subprocess.check_output([sys.executable, "-S", "-c", script, *arguments], cwd=tmp_path, env=environment)
    module, result = output.splitlines()
    assert module.decode().startswith(str(target))
    assert json.loads(result)["usage"]["completion_tokens"] == 3


def test_every_public_name_exists():
    assert [getattr(shardstep, name).__name__ for name in shardstep.__all__] == shardstep.__all__


@pytest.mark.parametrize(
    ("dtype", "has_bf16", "wanted"),
    [("bfloat16", True, "bfloat16"), ("bfloat16", False, "float16"), ("float32", False, "float32")],
)
def test_a_peer_changes_its_dtype_only_where_the_cpu_lacks_bf16(dtype, has_bf16, wanted):
    peer = compare.Entrant("Other", "openvino", settings={"model": "NAME-ir"}, without_bf16={"dtype": "float16"})
    assert compare.choose_settings(peer, "owner/tiny", dtype, has_bf16) == {"model": "tiny-ir", "dtype": wanted}


@pytest.mark.slow
def test_the_benchmark_runs_beside_a_peer(tiny, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"question": f"{i}?", "answer": "yes"}) + "\n" for i in range(169)))
    (tmp_path / "peers.toml").write_text('[[peer]]\nname = "Other"\nengine = "shardstep"\nsettings.over_grpc = true')
    flags = ["--model", tiny("llama"), "--repeats", "1", "--only", "chat", "poisson"]
    flags += ["--peers", tmp_path / "peers.toml", "--chart", tmp_path / "chart.svg"]
    table = subprocess.check_output([sys.executable, compare.__file__, rows, rows, *flags], text=True).splitlines()
    ours, other, leads = ([float(cell.replace(",", "")) for cell in line.split("|")[2:-1]] for line in table[4:7])
    assert len(leads) == 3 and leads[0] == pytest.approx(ours[0] / other[0], rel=0.05)
    assert f">{ours[0]:,.0f}<" in (tmp_path / "chart.svg").read_text()
