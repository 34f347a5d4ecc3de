"""Adapters through a pool and its servers, and what is refused."""

import os
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardstep import InvalidRequest, Pool, Sampling, ShardstepError
from shardstep.cluster.api.options import Options, resolve_options
from shardstep.cluster.changes.adapter_files import read_adapter
from shardstep.cluster.changes.peft import read_modules
from shardstep.cluster.models.resolve import resolve_model
from support.adapters import save_adapter
from support.models import edit_json, reference_greedy
from support.pools import greedy, wait_until

PROMPT = list(range(30))


def test_an_adapter_comes_and_goes_while_the_pool_serves(pool, http, tiny, tmp_path):
    (first, of_first), (second, of_second) = (save_adapter(tiny("llama"), tmp_path / str(n), n, r=n) for n in (2, 12))
    plain, tuned = pool.submit(PROMPT, greedy(200)), replace(greedy(8), adapter="tuned")
    pool.load_adapter("tuned", first)
    assert pool.submit(PROMPT, tuned).result().choices[0].token_ids == reference_greedy(of_first, PROMPT, 8)
    assert [each["id"] for each in http.get("/v1/models").json()["data"]][1:] == pool.status().adapters == ["tuned"]
    body = {"model": "tuned", "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    reply = http.post("/v1/completions", json=body | {"return_token_ids": True}).json()
    assert (reply["model"], reply["choices"][0]["token_ids"]) == ("tuned", reference_greedy(of_first, PROMPT, 8))
    with pytest.raises(InvalidRequest, match="loaded already"):
        pool.load_adapter("tuned", second)
    still_open = pool.submit(PROMPT, replace(tuned, max_tokens=200))
    pool.unload_adapter("tuned")
    with pytest.raises(InvalidRequest, match="no adapter 'tuned'"):
        pool.submit(PROMPT, tuned)
    assert http.post("/v1/completions", json=body).status_code == 404
    pool.load_adapter("tuned", second)
    result = pool.submit(PROMPT, tuned).result()
    assert (result.choices[0].token_ids, result.usage.cached_tokens) == (reference_greedy(of_second, PROMPT, 8), 0)
    pool.unload_adapter("tuned")
    assert still_open.result().choices[0].token_ids[:30] == reference_greedy(of_first, PROMPT, 30)
    assert plain.result().choices[0].token_ids[:30] == reference_greedy(tiny("llama"), PROMPT, 30)


@pytest.mark.slow
def test_adapters_and_drafts_outlive_a_kill_and_a_sleep(ray_runtime, tiny, tmp_path):
    folder, _ = save_adapter(tiny("llama"), tmp_path)
    sampling = Sampling(max_tokens=200, ignore_eos=True, seed=1, logprobs=0, adapter="a")
    with Pool(tiny("llama"), tp=2, cache_tokens=1024, adapters={"a": folder}, draft_model=tiny("llama")) as pool:
        (tmp_path / "adapter_model.safetensors").unlink()
        expected = pool.submit(PROMPT, sampling).result()
        assert pool.status().drafted_tokens == expected.usage.drafted_tokens > 0
        handle, workers = pool.submit(PROMPT, sampling), pool.status().workers
        os.kill(workers[1].pid, signal.SIGKILL)
        assert handle.result().choices == expected.choices
        wait_until(lambda: pool.status().restarts == 1)
        pool.sleep()
        pool.wake()
        assert pool.submit(PROMPT, sampling).result().choices == expected.choices
        assert [each.weight_bytes for each in pool.status().workers] == [each.weight_bytes for each in workers]


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"bias": "all"}, {}, "bias"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({"peft_type": "IA3", "feedforward_modules": ["a"]}, {}, "peft_type"),
        ({"a_later_variant": {"on": 1}}, {}, "a_later_variant"),
        ({"target_modules": ["q_proj"]}, {}, "its target_modules leaves out"),
        ({"target_modules": ".*q_proj"}, {}, "its target_modules leaves out"),
        ({"exclude_modules": ["mlp.up_proj"]}, {}, "up_proj, which its exclude_modules"),
        ({"layers_to_transform": 0}, {}, "layers.1.* its layers_to_transform"),
        ({"r": 5}, {}, "its r and this model call for"),
        ({"lora_alpha": "much"}, {}, "lora_alpha"),
        ({"rank_pattern": {"(": 2}}, {}, "rank_pattern"),
        ({}, {"base_model.model.lm_head.lora_A.weight": torch.ones(4, 60)}, "lm_head.* target_modules"),
        ({}, {"base_model.model.model.norm.weight": torch.ones(60)}, "no LoRA matrix"),
        ({}, {"base_model.model.model.layers.0.mlp.up_proj.lora_B.weight": None}, "lora_B as missing"),
    ],
)
def test_what_peft_would_serve_otherwise_is_refused_by_name(tiny, tmp_path, settings, tensors, message):
    folder, _ = save_adapter(tiny("llama"), tmp_path)
    edit_json(tmp_path / "adapter_config.json", **settings)
    stored = load_file(path := tmp_path / "adapter_model.safetensors") | tensors
    save_file({name: each.clone() for name, each in stored.items() if each is not None}, path)
    files = read_adapter(folder)
    with pytest.raises(InvalidRequest, match=message):
        read_modules(files.config, files.list_shapes(), resolve_model(tiny("llama"), Options()).spec)


def test_what_other_tools_add_to_an_adapter_changes_nothing(tiny, tmp_path):
    def read():
        files = read_adapter(str(tmp_path))
        return read_modules(files.config, files.list_shapes(), resolve_model(tiny("gemma4_text"), Options()).spec)

    save_adapter(tiny("gemma4_text"), tmp_path, target_modules=["q_proj", "k_proj"])
    expected, config, weights = read(), tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    edit_json(config, unsloth_training_method="qlora", auto_mapping={"unsloth_fixed": True}, merge_weights=True)
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    stored = {name: tensor.bfloat16() for name, tensor in load_file(weights).items()}
    unused = {f"base_model.model.model.layers.3.self_attn.k_proj.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}
    assert not stored.keys() & unused.keys()
    save_file(stored | unused, weights)
    assert read() == expected


def test_a_bad_name_or_folder_is_refused_and_harms_nothing(pool, tiny, tmp_path):
    for name, path, message in (
        ("a", tmp_path / "absent", "no folder"),
        ("a", tiny("llama"), "no adapter_config.json"),
        ("a\nb", tmp_path, "printable"),
        (tiny("llama"), tmp_path, "the model's own name"),
        ("a", None, "must be a folder"),
    ):
        with pytest.raises(InvalidRequest, match=message):
            pool.load_adapter(name, path)
    with pytest.raises(InvalidRequest, match="no adapter"):
        pool.unload_adapter("a")
    assert not pool.status().adapters


def test_the_option_takes_a_mapping_a_list_or_text():
    for given in ({"a": "x=1", "b": "y"}, ["a=x=1", "b=y"], "a=x=1, b=y"):
        assert resolve_options({"adapters": given}).adapters == {"a": "x=1", "b": "y"}
    for given, message in (("folder", "is not NAME=PATH"), (["a=x", "a=y"], "repeats a name")):
        with pytest.raises(ShardstepError, match=message):
            resolve_options({"adapters": given})
