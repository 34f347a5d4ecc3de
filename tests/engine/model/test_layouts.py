"""Checkpoints as the hub stores them, which is not always as `save_pretrained` writes them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shardstep.cluster.api.errors import InvalidOption, ShardstepError
from shardstep.cluster.api.options import Options
from shardstep.cluster.plan import make_plan
from shardstep.engine.errors import EngineError
from shardstep.engine.spec.sharding import Sharding
from support import models
from support.models import FAMILIES, SIZES, random_ids
from support.ranks import assert_matches_reference, make_config, running_group

PROMPTS = [random_ids(30, seed=1), random_ids(5, seed=2)]
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 60}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "gemma3": ("gemma3_text", {"vision_config": TOWER | {"image_size": 32}, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4_moe", {"vision_config": TOWER | {"num_key_value_heads": 2, "position_embedding_size": 8}}),
    "mistral3": ("ministral3", {"vision_config": TOWER | {"model_type": "pixtral", "image_size": 28}}),
    "qwen3_vl": ("qwen3", {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": []}}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": QWEN_TOWER}),
}


def check(folder, reference, count=4, **options):
    with running_group(str(folder), **{"tp": 2, "dtype": "float32", "page_size": 4} | options) as group:
        assert_matches_reference(reference, PROMPTS, group.generate(PROMPTS, count))


def make(family, **changes):
    return models.make_model(FAMILIES[family][0], **FAMILIES[family][1] | changes)


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_the_text_part_of_a_multimodal_model_runs(tmp_path, model_type):
    family, rest = MULTIMODAL[model_type]
    text = SIZES | FAMILIES[family][1] | ({"model_type": family} if model_type == "mistral3" else {})
    text |= {"pad_token_id": 0, "use_bidirectional_attention": "vision"} if model_type == "gemma4" else {}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, **rest)
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    check(models.save(models.randomise(model), tmp_path), model)


def test_the_text_part_of_a_unified_gemma_4_runs(tmp_path):
    text = {name: value for name, value in (SIZES | FAMILIES["gemma4_text"][1]).items() if "per_layer" not in name}
    text |= {"pad_token_id": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    config = transformers.AutoConfig.for_model("gemma4_unified", text_config=text)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    check(models.save(models.randomise(model), tmp_path), model, tp=3)


def test_a_tp_above_the_value_heads_of_a_delta_net_is_refused_by_their_name(tmp_path):
    folder = models.save(make("qwen3_5_text", linear_num_value_heads=2), tmp_path)
    with pytest.raises(EngineError, match="one of its 2 linear_num_value_heads"):
        Sharding(make_config(folder).spec, 3)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3", "minimax_m2", "mixtral"])
def test_experts_may_be_stacked_and_unused_tensors_are_skipped(tmp_path, tiny, family):
    models.save(model := make(family), tmp_path)
    unused = {"mtp.fc.weight": torch.ones(2, 2), "model.layers.3.eh_proj.weight": torch.ones(2, 2)}
    assert any(name.endswith("experts.gate_up_proj") for name in model.state_dict())
    save_file(model.state_dict() | unused, tmp_path / "model.safetensors")
    check(tmp_path, tiny(family))


def test_kimi_k2_runs_without_its_own_code(tmp_path):
    folder = models.save(model := make("deepseek_v3", n_group=1, topk_group=1), tmp_path)
    own_code = {"AutoConfig": "absent.DeepseekV3Config", "AutoModelForCausalLM": "absent.DeepseekV3ForCausalLM"}
    models.edit_json(tmp_path / "config.json", model_type="kimi_k2", auto_map=own_code, scoring_func="sigmoid")
    model.set_experts_implementation("eager")
    check(folder, model)
    models.edit_json(tmp_path / "config.json", scoring_func="softmax")
    with pytest.raises(ShardstepError, match="scoring_func is softmax"):
        make_config(folder)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "deepseek_v3",
            {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
        ),
        ("qwen3_5_text", {"layer_types": ["full_attention"] * 3}),
        ("qwen3_next", {"layer_types": ["linear_attention"] * 3, "linear_num_key_heads": 6}),
        ("gemma4_text", {"num_kv_shared_layers": 0, "attention_k_eq_v": True, "attention_bias": True}),
        ("gemma4_text", {"vocab_size_per_layer_input": 300}),
    ],
)
def test_other_shapes_of_a_family_run(tmp_path, family, changes):
    folder = models.save(make(family, **changes), tmp_path)
    check(folder, folder, tp=3)


@pytest.mark.parametrize("overlap", [False, True])
def test_longrope_serves_its_whole_context_as_transformers_does(tiny, overlap):
    """Past 64 tokens, every token of a sequence takes other frequencies."""
    folder, prompts = tiny("phi3_longrope"), [random_ids(200, 1), random_ids(200, 1)[:61], random_ids(200, 1)[:40]]
    with running_group(folder, tp=2, dtype="float32", page_size=4, overlap=overlap) as group:
        outcomes = group.generate(prompts, 7)
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        for count, (_, logits) in enumerate(sorted(outcome.logits.items())):
            expected = models.reference_logits(folder, prompt + outcome.tokens[:count])[-1]
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe_text", "deepseek_v3", "gemma4_text", "minimax_m2"])
def test_an_fp8_checkpoint_gives_the_logits_of_its_values(tmp_path, family):
    """Blocks of 16 x 16 stand for those of 128 x 128. As on the hub, routers and decay rates stay in floats."""
    plain, quantised = (tmp_path / name for name in ("plain", "fp8"))
    for folder in (plain, quantised):
        models.save(make(family), folder)
    values, stored = load_file(plain / "model.safetensors"), {}
    for name, weight in values.items():
        stored[name] = weight
        if weight.dim() == 2 and not any(each in name for each in ("embed", "head", "gate.", "proj_a.", "proj_b")):
            scales = torch.rand([-(-size // 16) for size in weight.shape]) / 100 + 0.005
            spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)[: len(weight), : weight.shape[1]]
            stored[name], stored[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            values[name] = stored[name].float() * spread
    save_file(values, plain / "model.safetensors")
    save_file(stored, quantised / "model.safetensors")
    fmt = "float8_e4m3fn" if family == "minimax_m2" else "e4m3"  # As their configs on the hub spell it.
    settings = {"quant_method": "fp8", "fmt": fmt, "weight_block_size": [16, 16]}
    models.edit_json(quantised / "config.json", quantization_config=settings)
    check(quantised, str(plain), tp=3)


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3", "gemma4_text"])
def test_a_plan_has_the_cache_of_a_real_start(tiny, family):
    options = {"tp": 2, "dtype": "bfloat16", "page_size": 16, "cache_tokens": 1024}
    plan = make_plan(Options(model=tiny(family), **options), 8 << 30)
    with running_group(tiny(family), **options) as group:
        assert [rank.cache_bytes for rank in plan.ranks] == [rank.cache_bytes for rank in group.ready]


@pytest.mark.parametrize(("tp", "memory_gib", "fits"), [(8, 141, True), (7, 141, True), (8, 80, False)])
def test_the_plan_for_deepseek_v3_in_fp8_adds_up_to_its_671b_parameters(tmp_path, tp, memory_gib, fits):
    config = {"model_type": "deepseek_v3", "dtype": "bfloat16", "max_position_embeddings": 163840}
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))  # transformers' defaults are that model's sizes.
    plan = make_plan(Options(model=str(tmp_path), tp=tp, device="cuda"), memory_gib << 30)
    weights = [rank.weight_bytes for rank in plan.ranks]
    # A byte a weight, a 32nd or a 16th more for scales, and a copy of each router and latent projection on every rank.
    assert 671e9 < sum(weights) < 671e9 * 1.09 and max(weights) < 1.1 * min(weights)
    assert plan.fits == fits
    assert plan.ranks[0].cache_bytes == plan.cache_tokens * 61 * (512 + 64) * 2
    with pytest.raises(InvalidOption, match="cache_dtype=int8 is not supported with latent attention"):
        make_plan(Options(model=str(tmp_path), cache_dtype="int8"), 1 << 40)
