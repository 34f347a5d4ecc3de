"""The option `quantize`, on whole models."""

import os
import shutil
import signal
import time

import pytest
import torch

from shardstep import Pool, Sampling
from shardstep.cluster.api.errors import InvalidOption
from shardstep.cluster.api.options import Options
from shardstep.cluster.models.resolve import resolve_model
from shardstep.engine.spec.precision import quantized
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.spec.weight_bytes import count_weight_bytes
from support.models import SMOL, edit_json, make_model, random_ids, reference_logits, save
from support.pools import PROCESSORS
from support.ranks import make_config, running_group

PROMPT = random_ids(12, seed=1)


def first_logits(model, **options):
    with running_group(model, dtype="float32", **options) as group:
        return group.generate([PROMPT], 1)[0].logits[len(PROMPT) - 1]


@pytest.mark.parametrize("family", ["llama_biased", "phi3", "gpt2", "gpt_oss", "qwen3_moe"])
def test_logits_are_near_the_models_and_the_same_in_both_styles_of_sharding(tiny, family):
    expected = reference_logits(tiny(family), PROMPT)[-1]
    found = {code: first_logits(tiny(family), quantize=code) for code in ("int8", "int4")}
    errors = {code: (logits - expected).norm() / expected.norm() for code, logits in found.items()}
    assert 0 < errors["int8"] < 0.05 < errors["int4"] < 0.6
    by_rows = first_logits(tiny(family), quantize="int4", tp=3, on_one_node=False, exact=False, attention="sdpa")
    torch.testing.assert_close(by_rows, found["int4"], atol=1e-4, rtol=0)


def test_the_planned_size_is_the_loaded_one(tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 512, "vocab_size": 512, "head_dim": 32}
    with running_group(save(make_model("llama", **sizes), tmp_path), quantize="int4") as group:
        config, loaded = group.ranks[0].shard.config, group.ready[0].weight_bytes
        assert [len(layer.mixer.qkv) for layer in group.ranks[0].shard.weights.layers] == [2] * 3
    assert count_weight_bytes(Sharding(config.spec, 1), 0, config.dtype) == pytest.approx(loaded, rel=0.01)


def test_int4_keeps_the_head_the_values_and_the_last_down_projections_in_int8():
    spec = resolve_model(SMOL, Options(quantize="int4")).spec
    head, layers, sensitive = 49152 * 576, 30 * 576 * (576 * 2 + 192 * 2 + 1536 * 3), 576 * (30 * 192 + 2 * 1536)
    bits = 8.5 * head + 4.5 * (layers - sensitive) + 8.25 * sensitive
    assert 8 * count_weight_bytes(Sharding(spec, 1), 0, "bfloat16") == bits
    assert not quantized(spec, "int8").sensitive_matrices


def test_it_is_refused_where_it_cannot_apply(tiny, tmp_path):
    with pytest.raises(InvalidOption, match="quantize=int8 cannot be used: olmo2 runs on transformers' own modules"):
        make_config(save(make_model("olmo2"), tmp_path / "fallback"), quantize="int8")
    folder = shutil.copytree(tiny("llama"), tmp_path / "fp8")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    with pytest.raises(InvalidOption, match="quantised already"):
        make_config(str(folder), quantize="int4")


@pytest.mark.slow
def test_a_kill_and_another_tp_change_no_bit_and_need_no_second_search(ray_runtime, tmp_path):
    from platformdirs import user_cache_path

    model = make_model("llama")
    model.lm_head.weight[0] += torch.randn(60, generator=torch.Generator().manual_seed(time.time_ns()))  # A new model.
    folder = save(model, tmp_path)
    scales = user_cache_path("shardstep") / "scales"

    def answer(tp):
        before = {*scales.glob("*/*")}
        options = {"quantize": "int4", "cache_dtype": "int8", "cache_tokens": 256, "logits_processors": PROCESSORS}
        pace = {"slow": {"seconds": 0.02 if tp > 1 else 0}}
        with Pool(folder, tp=tp, **options) as pool:
            sampling = Sampling(max_tokens=50, ignore_eos=True, seed=1, logprobs=0, processor_args=pace)
            handle, victim = pool.submit(PROMPT, sampling), pool.status().workers[-1].pid
            if tp > 1:
                next(iter(handle))
                os.kill(victim, signal.SIGKILL)
            choices, status = handle.result().choices, pool.status()
        assert (status.restarts, status.quantization, status.cache_dtype) == (tp - 1, "int4", "int8")
        return choices, {*scales.glob("*/*")} - before

    first, archives = answer(2)
    try:
        assert len(archives) == 2
        assert answer(1) == (first, set())
    finally:
        for archive in archives:
            shutil.rmtree(archive.parent, ignore_errors=True)
