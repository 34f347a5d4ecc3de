"""Quantised weights stay small, in a plan and during a load."""

import gc
import re
from pathlib import Path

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
from support.ranks import Shard, make_config, make_placements, running_group

HIDDEN, MLP = 1024, 4096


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
    spec = resolve_model(folder, Options()).spec
    assert [len(run) for run in Sharding(spec, tp, True).intermediate(size, 0)] == shares


@pytest.mark.slow
def test_a_pool_shows_the_format(ray_runtime):
    with Pool(str(CHECKPOINTS / "ct_mixed"), tp=2, cache_tokens=256) as pool:
        token_ids = pool.submit(PROMPT, Sampling(max_tokens=1, temperature=0)).result().choices[0].token_ids
        status = pool.status()
    assert token_ids == [load_file(CHECKPOINTS / "ct_mixed" / "logits.expected")["logits"][-1].argmax()]
    assert (status.quantization, status.cache_dtype) == ("compressed-tensors fp8+int4+int8", "float32")


def write_large_model(folder, num_layers, vocab_size, write_matrix, **config):
    """The file has both the head and the embedding, with equal values."""
    changed_copy("gptq", folder, {"group_size": 128}, model_type="llama", layer_types=None)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": MLP, "num_hidden_layers": num_layers, "vocab_size": vocab_size}
    edit_json(folder / "config.json", num_attention_heads=16, num_key_value_heads=16, head_dim=64, **sizes, **config)
    tensors = {f"{name}.weight": halves(vocab_size, HIDDEN) for name in ("embed_tokens", "lm_head")}
    tensors["norm.weight"] = torch.ones(HIDDEN)
    shapes = {f"self_attn.{name}": (HIDDEN, HIDDEN) for name in "qkvo"}
    shapes |= {"mlp.gate": (HIDDEN, MLP), "mlp.up": (HIDDEN, MLP), "mlp.down": (MLP, HIDDEN)}
    for layer in range(num_layers):
        for name in ("input", "post_attention"):
            tensors[f"layers.{layer}.{name}_layernorm.weight"] = torch.ones(HIDDEN)
        for name, shape in shapes.items():
            tensors |= {f"layers.{layer}.{name}_proj.{key}": each for key, each in write_matrix(*shape).items()}
    save_file(tensors, folder / "model.safetensors")


def halves(*shape):
    return torch.ones(shape, dtype=torch.float16)


def measure_load(folder, **options):
    """A rank's peak of resident memory, less what it had before, as a multiple of the weights that it then holds."""

    def read(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    shard = Shard(make_config(str(folder), dtype="bfloat16", **options), make_placements(1)[0])
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    shard.load_weights(False)
    peak, held = read("VmHWM") - before, shard.backend.kernels.weight_bytes
    (folder / "model.safetensors").unlink()
    print(f"The peak was {peak / held:.2f} times the {held / 1e6:.0f} MB of weights.")
    return peak / held


@pytest.mark.slow
def test_a_load_takes_little_more_memory_than_the_weights(tmp_path):
    def write_gptq(depth, width):
        qweight = torch.ones(depth // 8, width, dtype=torch.int32)
        qzeros = torch.ones(depth // 128, width // 8, dtype=torch.int32)
        return {"qweight": qweight, "qzeros": qzeros, "scales": halves(depth // 128, width)}

    write_large_model(tmp_path, 24, 16384, write_gptq)
    assert 0.5 < measure_load(tmp_path) < 1.3


@pytest.mark.slow
def test_so_does_quantising_a_model_that_is_half_embedding(tmp_path):
    config = {"tie_word_embeddings": True, "quantization_config": None}
    write_large_model(tmp_path, 5, 81920, lambda depth, width: {"weight": halves(width, depth)}, **config)
    assert 0.5 < measure_load(tmp_path, quantize="int8") < 1.3
