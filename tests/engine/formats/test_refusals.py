"""What cannot be served is refused by its name before any weights load, and nothing is read as another format."""

import pytest
import torch

from shardstep import ShardstepError
from shardstep.cluster.api.options import Options
from shardstep.cluster.models.resolve import resolve_model
from shardstep.cluster.plan import make_plan
from support.models import edit_json
from support.quantised import changed_copy

WEIGHTS, LAYER = "config_groups.group_0.weights", "model.layers.0.self_attn.o_proj"


@pytest.mark.parametrize(
    ("case", "setting", "value"),
    [
        ("awq", "quant_method", "bitsandbytes"),
        ("awq", "quant_method", None),
        ("awq", "version", "gemv"),
        ("awq", "bits", 8),
        ("awq", "modules_to_not_convert", 3),
        ("gptq", "bits", 3),
        ("gptq", "spinquant_config", {"r1": True}),
        ("gptq", "group_size", 0),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "is_marlin_format", True),
        ("gptq", "dynamic", {"+:.*mlp": {"bits": 2}}),
        ("gptq", "dynamic", {"-:(": {}}),
        ("auto_round", "data_type", "mx_fp"),
        ("auto_round", "packing_format", "auto_round:llm_compressor"),
        ("auto_round", "rotation_config", {"block_size": 32}),
        ("fp8_blocks", "fmt", "e5m2"),
        ("fp8_blocks", "weight_block_size", [128]),
        ("fp8_blocks", "expert_dtype", "fp4"),
        ("ct_w4a16", "sparsity_config", {"format": "sparse-24-bitmask"}),
        ("ct_w4a16", "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}),
        ("ct_w4a16", "config_groups.group_0.format", "marlin-24"),
        ("ct_w4a16", f"{WEIGHTS}.num_bits", 3),
        ("ct_w4a16", f"{WEIGHTS}.strategy", "attn_head"),
        ("ct_nvfp4", f"{WEIGHTS}.group_size", 32),
        ("ct_fp8_tensors", f"{WEIGHTS}.symmetric", False),
        ("modelopt_mixed", "quant_algo", "W4A16_AWQ"),
    ],
)
def test_a_scheme_that_cannot_be_served_is_refused_from_the_config_alone(tmp_path, case, setting, value):
    folder = changed_copy(case, tmp_path, {setting: value})
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ShardstepError, match=f"not supported: its quantization_config.{setting}"):
        resolve_model(folder, Options())


def test_so_is_one_in_the_file_beside_the_config(tmp_path):
    folder = changed_copy("modelopt_nvfp4", tmp_path)
    edit_json(tmp_path / "hf_quant_config.json", quantization={"quant_algo": "NVFP4_AWQ"})
    with pytest.raises(ShardstepError, match=r"hf_quant_config.json.quantization.quant_algo is \"NVFP4_AWQ\""):
        resolve_model(folder, Options())


def test_so_is_a_quantised_model_that_would_run_on_transformers_modules(tmp_path):
    with pytest.raises(ShardstepError, match=r"quantization_config \(gptq int4\): olmo2 runs on transformers'"):
        resolve_model(changed_copy("gptq", tmp_path, model_type="olmo2"), Options())


@pytest.mark.parametrize(
    ("case", "settings", "cause"),
    [
        ("awq", {"quant_method": "gptq"}, "qweight has shape"),
        ("gptq", {"quant_method": "awq", "checkpoint_format": None}, "qweight has shape"),
        ("gptq", {"bits": 8}, "qweight has shape"),
        ("gptq", {"group_size": 16}, "scales has shape"),
        ("gptq_desc_act", {"desc_act": False}, "g_idx do not fit"),
        ("fp8_blocks", {"weight_block_size": [32, 16]}, "weight_scale_inv has shape"),
        ("fp8_blocks", {"weight_block_size": None}, "weight_scale_inv has shape"),
        ("ct_int8", {"quant_method": "fp8"}, "weight is I8; the config calls for F8_E4M3"),
        ("ct_int8", {f"{WEIGHTS}.symmetric": True}, "weight_zero_point is not zero"),
        ("ct_int8", {"config_groups.group_0.targets": ["re:.*mlp"]}, "weight_zero_point, which its .* not explain"),
        ("ct_w4a16", {f"{WEIGHTS}.symmetric": False}, "no tensor .*weight_zero_point"),
        ("ct_nvfp4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "no tensor .*q_proj.weight,"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(tmp_path, case, settings, cause):
    with pytest.raises(ShardstepError, match=cause):
        make_plan(Options(model=changed_copy(case, tmp_path, settings)), 1 << 32)


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("fp8_blocks", {f"{LAYER}.weight_scale_inv": None}, "o_proj.weight is F8_E4M3"),
        ("fp8_blocks", {f"{LAYER}.weight": torch.zeros(54, 60)}, "o_proj.weight is F32"),
        ("gptq_desc_act", {f"{LAYER}.g_idx": None}, "no tensor .*g_idx"),
        ("gptq_desc_act", {f"{LAYER}.g_idx": torch.zeros(96, dtype=torch.int32)}, "g_idx do not fit"),
        ("modelopt_nvfp4", {f"{LAYER}.pre_quant_scale": torch.ones(96)}, "pre_quant_scale, which"),
        ("mxfp4", {"model.layers.0.mlp.experts.down_proj_scales": None}, "no tensor .*down_proj_scales"),
    ],
)
def test_a_missing_or_unexplained_tensor_is_refused(tmp_path, case, changes, cause):
    def change(stored):
        for name, tensor in changes.items():
            stored.pop(name) if tensor is None else stored.update({name: tensor})

    with pytest.raises(ShardstepError, match=cause):
        make_plan(Options(model=changed_copy(case, tmp_path, tensors=change)), 1 << 32)


@pytest.mark.parametrize("case", ["fp8_blocks", "awq", "ct_int8"])
def test_quantised_tensors_without_their_config_are_refused(tmp_path, case):
    with pytest.raises(ShardstepError, match=r"q_proj.weight.*quantization_config"):
        make_plan(Options(model=changed_copy(case, tmp_path, quantization_config=None)), 1 << 32)


def test_a_config_without_quantised_tensors_is_refused(tiny):
    options = Options(model=tiny("llama"), config_overrides={"quantization_config": {"quant_method": "fp8"}})
    with pytest.raises(ShardstepError, match="says fp8, but no matrix is stored so"):
        make_plan(options, 1 << 32)
