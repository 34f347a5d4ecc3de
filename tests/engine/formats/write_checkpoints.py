"""Writes checkpoints/: tiny random models, each quantised and packed by its format's own library.

Beside each are the logits that transformers gives, in fp32, for the weights as that library dequantises them. Plain FP8
has no such library, so torch rounds it. The tests need none of the libraries.

To write the files again, from the repository's root:

    python -m venv /tmp/writers
    /tmp/writers/bin/pip install compressed-tensors==0.21.0 auto-round==0.16.1 nvidia-modelopt==0.49.0
    PYTHONPATH=tests /tmp/writers/bin/python tests/engine/formats/write_checkpoints.py
"""

import json
import re
import shutil
import sys
import tempfile
import zlib
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from support.models import HYBRID, edit_json, make_model, reference_logits
from support.quantised import CHECKPOINTS, PROMPT

# At tp=3 a rank has 32 of the attention's inputs, and at tp=2 it has 48, which cuts a group of 32.
SIZES = {"vocab_size": 64, "hidden_size": 64, "head_dim": 16, "num_hidden_layers": 1, "eos_token_id": None}
MODELS = {
    "dense": ("qwen2", {"intermediate_size": 96}),
    "odd": ("llama", {"hidden_size": 54, "intermediate_size": 77, "head_dim": 10, "tie_word_embeddings": True}),
    "fused": ("phi3", {"intermediate_size": 64}),
    "experts": ("mixtral", {"intermediate_size": 64, "num_local_experts": 3, "num_experts_per_tok": 2}),
    "gpt_oss": (
        "gpt_oss",
        HYBRID | {"layer_types": ["full_attention"], "intermediate_size": 96, "num_local_experts": 3}
        | {"num_experts_per_tok": 2},
    ),
}  # fmt: skip
ROUTER = "re:.*\\.gate$"


def projections(tensors, pattern=r".*(_proj|\.w\d)"):
    return [name.removesuffix(".weight") for name in list(tensors) if re.fullmatch(rf"({pattern})\.weight", name)]


def linear(weight, kind=nn.Linear):
    module = nn.Linear(*weight.shape[::-1], bias=False) if kind is nn.Linear else nn.Embedding(*weight.shape)
    module.weight = nn.Parameter(weight.clone(), requires_grad=False)
    return module


def extremes(weight, block_width, group_size):
    """The least and greatest weight of each block. Blocks at the edges may be ragged."""
    blocks = [rows.split(group_size, 1) for rows in weight.split(block_width)]
    return (torch.tensor([[pick(block) for block in row] for row in blocks]) for pick in (torch.min, torch.max))


def spread(values, block_width, group_size, shape):
    return values.repeat_interleave(block_width, 0).repeat_interleave(group_size, 1)[: shape[0], : shape[1]]


def shuffled_groups(name, depth, group_size):
    """Matrices that have the same input get the same order, as they do from a calibration."""
    seed = zlib.crc32(re.sub(r"(q|k|v|gate|up)_proj|w1|w3", "", name).encode())
    return (torch.randperm(depth, generator=torch.Generator().manual_seed(seed)) // group_size).int()


def fp8(tensors, values, folder, block=None, by_channel=False, has_exponents=False):
    for name in projections(tensors):
        weight = tensors[f"{name}.weight"]
        sizes = block or (1 if by_channel else len(weight), weight.shape[1])
        least, greatest = extremes(weight, *sizes)
        scales = torch.maximum(-least, greatest) / 448
        scales = scales.log2().ceil().exp2() if has_exponents else scales
        codes = (weight / spread(scales, *sizes, weight.shape)).to(torch.float8_e4m3fn)
        tensors[f"{name}.weight"] = codes
        values[f"{name}.weight"] = codes.float() * spread(scales, *sizes, weight.shape)
        if block:
            tensors[f"{name}.weight_scale_inv"] = scales.to(torch.float8_e8m0fnu) if has_exponents else scales
        else:
            tensors[f"{name}.weight_scale"] = scales if by_channel else scales[0, 0]
            tensors[f"{name}.input_scale"] = torch.tensor(0.1)
    config = {"quant_method": "fbgemm_fp8" if by_channel else "fp8"} | ({"weight_block_size": block} if block else {})
    edit_json(folder / "config.json", quantization_config=config | ({"scale_fmt": "ue8m0"} if has_exponents else {}))


def compressed(tensors, values, folder, groups, ignore=("lm_head", ROUTER), is_reordered=False):
    """`groups` has a preset, its targets and changes to its weights' settings for each config group."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.lifecycle.forward import dequantize, fake_quantize, quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, names = nn.Module(), projections(tensors, r".*(_proj|\.w\d|\.gate|lm_head|embed_tokens)")
    for name in names:
        parent = model
        for step in name.split(".")[:-1]:
            parent = parent._modules.setdefault(step, nn.Module())
        kind = nn.Embedding if "embed" in name else nn.Linear
        parent.add_module(name.split(".")[-1], linear(tensors[f"{name}.weight"], kind))
    schemes = {}
    for number, (preset, targets, changes) in enumerate(groups):
        scheme = schemes[f"group_{number}"] = quantization.preset_name_to_scheme(preset, targets)
        scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=list(ignore))
    quantization.apply_quantization_config(model, config, show_progress=False)
    for name, module in model.named_modules():
        if not hasattr(module, "quantization_scheme"):
            continue
        args, weight = module.quantization_scheme.weights, tensors.pop(f"{name}.weight")
        sizes = args.block_structure or (len(weight) if args.strategy == "tensor" else 1, args.group_size or 999)
        whole = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
        scales, zeros = calculate_qparams(*extremes(weight, *sizes), args, whole)
        for key, parameter in module.named_parameters():
            found = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros, "weight_global_scale": whole}
            parameter.data = found[key].reshape(parameter.shape) if key in found else torch.ones_like(parameter)
        scales, zeros = module.weight_scale.data, module.weight_zero_point.data
        values[f"{name}.weight"] = fake_quantize(weight, scales, zeros, args, global_scale=whole)
        if is_reordered:  # The library no longer writes actorder=group, so this is what its g_idx meant.
            of_inputs = tensors[f"{name}.weight_g_idx"] = shuffled_groups(name, weight.shape[1], args.group_size)
            order = of_inputs.argsort()
            codes = quantize(weight, scales, zeros, args)
            values[f"{name}.weight"] = dequantize(codes[:, order], scales, zeros, args)[:, order.argsort()]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(str(folder))
    tensors |= model.state_dict()
    if is_reordered:
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
        edit_json(folder / "config.json", quantization_config=config)


def packed(tensors, values, folder, config, layout, bits=lambda name: 4, pattern=r".*(_proj|\.w\d)"):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    for name in filter(bits, projections(tensors, pattern)):
        weight, top = tensors.pop(f"{name}.weight"), 2 ** bits(name) - 1
        size = config["group_size"] if config["group_size"] > 0 else weight.shape[1]
        groups = torch.arange(weight.shape[1], dtype=torch.int32) // size
        groups = shuffled_groups(name, weight.shape[1], size) if config.get("desc_act") else groups
        order = groups.argsort(stable=True)
        weight = weight[:, order]
        least, greatest = extremes(weight, 1, size)
        scales = ((greatest - least) / top).half().float()
        zeros = (top + 1) // 2 if config.get("sym") else (-least / scales).round().clamp(1, top)
        if layout == "awq":
            module = WQLinear_GEMM.from_linear(linear(weight), 4, size, False, scales.T, zeros.T, "cpu")
            found = dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, size)
        else:
            kind = (qlinear_torch_zp if layout == "gptq" else qlinear_torch).QuantLinear
            module, unordered = (kind(bits(name), size, *weight.shape[::-1], False) for _ in range(2))
            module.device = unordered.device = "cpu"
            module.pack(linear(weight), scales, zeros, device="cpu")
            found = module.float()(torch.eye(weight.shape[1]))[order.argsort()]
            if config["quant_method"] == "gptq":  # The codes are stored in the inputs' own order.
                codes = found.T / scales[:, groups] + (zeros if config["sym"] else zeros[:, groups])
                unordered.pack(linear(codes), torch.ones_like(scales), 0, device="cpu")
                module.qweight, tensors[f"{name}.g_idx"] = unordered.qweight, groups
        tensors |= {f"{name}.{key}": tensor for key, tensor in module.half().state_dict().items()}
        values[f"{name}.weight"] = found.T
    edit_json(folder / "config.json", quantization_config=config)


def gpt_oss(tensors, values, folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for name in [name for name in tensors if name.endswith("_proj")]:
        count, depth, width = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (count, width, depth // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": skipped})


def modelopt(tensors, values, folder, algorithm, is_beside):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    layers = {}
    for name in projections(tensors):
        weight = tensors[f"{name}.weight"]
        if algorithm == "NVFP4" or (algorithm == "MIXED_PRECISION" and "experts" in name):
            codes, scales, whole = NVFP4QTensor.quantize(weight, 16)
            found = codes.dequantize(torch.float32, scale=scales, double_scale=whole, block_sizes={-1: 16})
            tensors[f"{name}.weight_scale_2"] = whole
            layers[re.sub(r"(?<=experts)\..*", "", name)] = {"quant_algo": "NVFP4", "group_size": 16}
        else:
            codes, scales = FP8QTensor.quantize(weight)
            found, layers[name] = codes.dequantize(torch.float32, scale=scales), {"quant_algo": "FP8"}
        tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"] = codes._quantized_data, scales
        tensors[f"{name}.input_scale"], values[f"{name}.weight"] = torch.tensor(0.1), found
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.5)
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    settings |= {"quantized_layers": layers} if algorithm == "MIXED_PRECISION" else {}
    config = {"producer": {"name": "modelopt"}, "quantization": settings}
    edit_json(folder / "hf_quant_config.json", **config)
    if not is_beside:
        edit_json(folder / "config.json", quantization_config=convert_hf_quant_config_format(config))


def preset(name, **changes):
    return partial(compressed, groups=[(name, ["Linear"], changes)])


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
CASES = {
    "fp8_blocks": ("odd", partial(fp8, block=(16, 32))),
    "fp8_exponents": ("experts", partial(fp8, block=(48, 48), has_exponents=True)),
    "fp8_channels": ("odd", partial(fp8, by_channel=True)),
    "fp8_tensors": ("fused", fp8),
    "ct_fp8_tensors": ("odd", preset("FP8")),
    "ct_fp8_blocks": ("odd", preset("FP8_BLOCK", block_structure=[16, 16])),
    "ct_int8": ("odd", preset("W8A8", symmetric=False)),
    "ct_w4a16": ("experts", preset("W4A16", group_size=32)),
    "ct_w4a16_odd": ("odd", preset("W4A16_ASYM", group_size=None, strategy="channel")),
    "ct_actorder": ("dense", partial(preset("W4A16_ASYM", group_size=16), is_reordered=True)),
    "ct_nvfp4": ("dense", preset("NVFP4")),
    "ct_mxfp4": ("fused", preset("MXFP4A16")),
    "ct_mixed": (
        "dense",
        partial(
            compressed,
            groups=[
                ("W4A16", ["Linear", "Embedding"], {"group_size": 32}),
                ("W8A16", ["re:.*(k|down)_proj$"], {"group_size": 16, "strategy": "group", "symmetric": False}),
                ("FP8_DYNAMIC", ["lm_head"], {}),
            ],
            ignore=["re:.*gate_proj"],
        ),
    ),
    "gptq": ("dense", partial(packed, config=GPTQ | {"sym": True}, layout="gptq")),
    "gptq_desc_act": ("experts", partial(packed, config=GPTQ | {"sym": False, "desc_act": True}, layout="gptq")),
    "gptq_v2_dynamic": (
        "dense",
        partial(
            packed,
            config=GPTQ
            | {"bits": 8, "group_size": -1, "sym": False, "checkpoint_format": "gptq_v2", "lm_head": True}
            | {"dynamic": {r"-:.*o_proj": {}, r"+:.*\.(v|up)_proj": {"bits": 4}}},
            layout="gptq_v2",
            bits=lambda name: 0 if "o_proj" in name else 4 if re.search("(v|up)_proj", name) else 8,
            pattern=".*_proj|lm_head",
        ),
    ),
    "awq": (
        "experts",
        partial(packed, config={"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, layout="awq"),
    ),
    "auto_round": (
        "fused",
        partial(
            packed,
            config=AUTO_ROUND
            | {"sym": True, "packing_format": "auto_round:auto_gptq"}
            | {"extra_config": {"model.layers.0.mlp.down_proj": {"bits": 8}, ".*o_proj.*": {"bits": 16}}},
            layout="gptq",
            bits=lambda name: 0 if "o_proj" in name else 8 if "down" in name else 4,
        ),
    ),
    "mxfp4": ("gpt_oss", gpt_oss),
    "modelopt_nvfp4": ("dense", partial(modelopt, algorithm="NVFP4", is_beside=True)),
    "modelopt_mixed": ("experts", partial(modelopt, algorithm="MIXED_PRECISION", is_beside=False)),
}


def write(case, scratch):
    (kind, quantise), folder = CASES[case], CHECKPOINTS / case
    torch.manual_seed(0)
    make_model(MODELS[kind][0], **SIZES | MODELS[kind][1]).bfloat16().float().save_pretrained(scratch)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    shutil.copy(scratch / "config.json", folder)
    values = {name: tensor.clone() for name, tensor in load_file(scratch / "model.safetensors").items()}
    tensors = dict(values)
    quantise(tensors, values, folder)
    for name, tensor in tensors.items():
        tensors[name] = tensor.bfloat16() if tensor.dtype == torch.float32 and "scale" not in name else tensor
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    save_file({name: tensor.contiguous() for name, tensor in values.items()}, scratch / "model.safetensors")
    save_file({"logits": reference_logits(str(scratch), PROMPT)}, folder / "logits.expected")


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            write(case, Path(scratch))
