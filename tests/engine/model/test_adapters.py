"""LoRA adapters against PEFT, through real ranks."""

import pytest

from shardstep.cluster.changes.adapter_files import read_adapter
from shardstep.cluster.changes.peft import read_modules
from shardstep.engine.spec.adapters import Adapter
from shardstep.worker.changes import ChangeAdapters
from support.adapters import save_adapter
from support.gpu import record
from support.models import random_ids
from support.ranks import assert_matches_reference, running_group

PROMPTS = [random_ids(21, seed=1), random_ids(3, seed=2)]
PATTERNS = {"rank_pattern": {"v_proj": 9, r"layers\.1\..*down_proj": 2}, "alpha_pattern": {"q_proj": 1, "up_proj": 11}}
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
DELTA = ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "shared_expert_gate"]


def load(group, *folders):
    """Their numbers run from 1."""
    for number, folder in enumerate(folders, 1):
        files = read_adapter(folder)
        modules = read_modules(files.config, files.list_shapes(), group.ranks[0].shard.config.spec)
        group.channel.send(ChangeAdapters(0, [*range(1, len(folders) + 1)], Adapter(number, modules, files.weights)))


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama_biased", PATTERNS | {"use_rslora": True}, {"tp": 3}),
        ("llama", {"target_modules": ["k_proj", "gate_proj"], "layers_to_transform": [2]}, {"attention": "sdpa"}),
        ("granite", {}, {"tp": 2, "on_one_node": False, "exact": False}),
        ("phi3", {"r": 70}, {"tp": 2}),
        ("gpt2", {"fan_in_fan_out": True}, {"tp": 3}),
        ("gemma4_text", {"exclude_modules": ["per_layer_model_projection"]}, {"tp": 2}),
        ("deepseek_v3", {"target_modules": LATENT}, {"tp": 2}),
        ("qwen3_next", {"target_modules": DELTA}, {"tp": 3}),
        pytest.param(
            "llama", {}, {"attention": "triton", "capture": record}, marks=[pytest.mark.slow, pytest.mark.gpu]
        ),
    ],
)
def test_an_adapter_gives_pefts_logits_beside_requests_without_one(tiny, tmp_path, family, settings, options):
    folder, expected = save_adapter(tiny(family), tmp_path, **settings)
    with running_group(tiny(family), dtype="float32", page_size=4, max_batch_tokens=13, **options) as group:
        load(group, folder)
        adapted = [group.admit(prompt, 3, adapter_number=1)[0] for prompt in PROMPTS]
        plain = group.generate(PROMPTS, 3)
        assert_matches_reference(expected, PROMPTS, group.finish(adapted))
    assert_matches_reference(tiny(family), PROMPTS, plain)
    assert adapted[0].logprobs != plain[0].logprobs


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_bits_are_the_same_alone_and_among_more_adapters_than_slots(tiny, tmp_path, quantize):
    ranks = [{"r": 3}, {"r": 17, "target_modules": ["v_proj", "down_proj"]}, PATTERNS]
    folders = [save_adapter(tiny("llama"), tmp_path / str(seed), seed, **own)[0] for seed, own in enumerate(ranks)]
    options, rule, alone = {"dtype": "bfloat16", "quantize": quantize}, {"temperature": 1.0, "seed": 1}, []
    for chosen in ([], *([folder] for folder in folders)):
        with running_group(tiny("llama"), **options) as group:
            load(group, *chosen)
            alone += group.generate(PROMPTS[:1], 70, adapter_number=len(chosen), **rule)
    with running_group(tiny("llama"), tp=3, max_adapters=2, overlap=True, page_size=4, **options) as group:
        load(group, *folders)
        together = group.finish([group.admit(PROMPTS[0], 70, adapter_number=each, **rule)[0] for each in range(4)])
    assert [(each.tokens, each.logprobs) for each in together] == [(each.tokens, each.logprobs) for each in alone]
    assert len({tuple(each.tokens) for each in alone}) == 4 and not any(each.cached for each in together)
