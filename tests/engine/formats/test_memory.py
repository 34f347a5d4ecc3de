"""Quantised weights stay small, in a plan and during a load."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardstep import Pool, Sampling
from shardstep.cluster.api.options import Options
from shardstep.cluster.models.resolve import resolve_model
from shardstep.cluster.plan import make_plan
from shardstep.engine.spec.sharding import Sharding
from support.models import edit_json
from support.quantised import CASES, CHECKPOINTS, PROMPT, changed_copy
from support.ranks import running_group

# A rank's peak of resident memory while it loads, less what it had before.
MEASURE = """
import pathlib, re, sys
from support.ranks import Shard, make_config, make_placements

def read(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

shard = Shard(make_config(sys.argv[1], dtype="bfloat16"), make_placements(1)[0])
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = read("VmRSS")
shard.load_weights(False)
print(read("VmHWM") - before)
"""
HIDDEN, MLP, LAYERS, VOCABULARY = 1024, 4096, 32, 16384


@pytest.mark.parametrize("case", CASES)
def test_a_plan_knows_the_format_and_its_size(case):
    options = {"dtype": "bfloat16", "tp": 2, "attention": "sdpa", "cache_tokens": 256}
    plan = make_plan(Options(model=str(CHECKPOINTS / case), **options), 1 << 32)
    with running_group(str(CHECKPOINTS / case), **options) as group:
        held = [rank.weight_bytes for rank in group.ready]
    # A config does not state the type of its scales. Here some are float32, and groups are small.
    assert [rank.weight_bytes for rank in plan.ranks] == pytest.approx(held, rel=0.1)
    assert plan.quantization


@pytest.mark.parametrize(
    ("size", "tp", "shares"), [(1408, 3, [512, 512, 384]), (768, 4, [192] * 4), (1400, 2, [768, 632]), (5, 2, [3, 2])]
)
def test_a_split_by_rows_falls_between_groups_or_their_halves(tmp_path, size, tp, shares):
    folder = changed_copy("awq", tmp_path, {"group_size": 128}, intermediate_size=size)
    assert [len(run) for run in Sharding(resolve_model(folder, Options()).spec, tp, True).mlp(0)] == shares


@pytest.mark.slow
def test_a_pool_shows_the_format(ray_runtime):
    with Pool(str(CHECKPOINTS / "ct_mixed"), tp=2, cache_tokens=256) as pool:
        token_ids = pool.submit(PROMPT, Sampling(max_tokens=1, temperature=0)).result().choices[0].token_ids
        status = pool.status()
    assert token_ids == [load_file(CHECKPOINTS / "ct_mixed" / "logits.expected")["logits"][-1].argmax()]
    assert (status.quantization, status.cache_dtype) == ("compressed-tensors fp8+int4+int8", "float32")


def write_large_gptq(folder):
    changed_copy("gptq", folder, {"group_size": 128}, model_type="llama", layer_types=None)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": MLP, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    edit_json(folder / "config.json", num_attention_heads=16, num_key_value_heads=16, head_dim=64, **sizes)
    tensors = {f"{name}.weight": torch.ones(VOCABULARY, HIDDEN).half() for name in ("embed_tokens", "lm_head")}
    tensors["norm.weight"] = torch.ones(HIDDEN)
    shapes = {f"self_attn.{name}": (HIDDEN, HIDDEN) for name in "qkvo"}
    shapes |= {"mlp.gate": (HIDDEN, MLP), "mlp.up": (HIDDEN, MLP), "mlp.down": (MLP, HIDDEN)}
    for layer in range(LAYERS):
        for name in ("input", "post_attention"):
            tensors[f"layers.{layer}.{name}_layernorm.weight"] = torch.ones(HIDDEN)
        for name, (depth, width) in shapes.items():
            module = f"layers.{layer}.{name}_proj"
            tensors[f"{module}.qweight"] = torch.ones(depth // 8, width, dtype=torch.int32)
            tensors[f"{module}.qzeros"] = torch.ones(depth // 128, width // 8, dtype=torch.int32)
            tensors[f"{module}.scales"] = torch.ones(depth // 128, width).half()
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.slow
def test_a_load_takes_little_more_memory_than_the_files(tmp_path):
    write_large_gptq(tmp_path)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    peak = int(subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path], env=environment))
    size = (tmp_path / "model.safetensors").stat().st_size
    (tmp_path / "model.safetensors").unlink()
    print(f"The peak was {peak / size:.2f} times the file's {size / 1e6:.0f} MB.")
    assert 0.9 * size < peak < 1.3 * size
