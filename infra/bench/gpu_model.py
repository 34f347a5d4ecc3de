"""Prepare a model for infra/gpu-check: `gpu_model.py 8b|tiny FOLDER bf16|fp8|int4|TRAINED_MODEL`.

A format's name writes a Llama with random weights to the folder. Either way the folder gets reference.json, with a
prompt and transformers' logprobs of it. A quantised model's reference comes from the very values that it stores.
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from gpu_workload import SIZES, Figures, Size, make_prompt, print_figures

_GROUP_SIZE = 128
# The formats of compressed-tensors, which vLLM reads too.
_QUANTIZED: dict[str, tuple[str, dict[str, Any]]] = {
    "fp8": ("float-quantized", {"type": "float", "num_bits": 8, "strategy": "channel"}),
    "int4": ("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": _GROUP_SIZE}),
}
_TEXT = "A river rises in the hills, gathers the streams of its valley, and carries their water down to the sea. " * 4


def write_random_model(size: Size, folder: Path, kind: str) -> Iterator[Figures]:
    bandwidth = measure_bandwidth(size)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**size.config, max_position_embeddings=8192, eos_token_id=None)
    with torch.device(size.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    stored = {}
    for name, weight in model.state_dict().items():
        parts = quantize(weight, kind) if kind in _QUANTIZED and name.endswith("_proj.weight") else {"": weight}
        stored |= {name + suffix: part.cpu() for suffix, part in parts.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    described = config.to_dict() | {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"} | describe_format(kind)
    (folder / "config.json").write_text(json.dumps(described))
    make_tokenizer(config.vocab_size).save_pretrained(folder)
    # In a longer step FP8 kernels round their inputs too, and 32 random layers would magnify that past any tolerance.
    write_reference(model, make_prompt(size, -1)[: 64 if kind == "fp8" else None], folder)
    read_bytes = sum(tensor.nbytes for name, tensor in stored.items() if "embed_tokens" not in name)
    yield {"bandwidth_gb_s": round(bandwidth / 1e9), "decode_limit": round(bandwidth / read_bytes, 1)}


def describe_trained_model(size: Size, folder: Path, name: str) -> Iterator[Figures]:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto").requires_grad_(False)
    except OSError as error:
        yield {"unavailable": str(error).partition("\n")[0]}
        return
    write_reference(model.to(size.device), tokenizer.encode(_TEXT), folder)
    yield {"num_heads": model.config.get_text_config().num_attention_heads}


def write_reference(model: Any, prompt: list[int], folder: Path) -> None:
    ids = torch.tensor([prompt], device=model.device)
    logprobs = model(ids).logits[0, :-1].float().log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
    (folder / "reference.json").write_text(json.dumps({"prompt": prompt, "logprobs": logprobs.tolist()}))


def quantize(weight: Tensor, kind: str) -> dict[str, Tensor]:
    """Rounds the weight in place, and returns the tensors that store it, by the suffixes of their names."""
    if kind == "fp8":
        scales = weight.abs().amax(1, keepdim=True) / 440  # A little under e4m3's 448, since the scale is rounded too.
        codes = (weight.float() / scales).to(torch.float8_e4m3fn)
        weight.copy_(codes.float() * scales)
        return {"": codes, "_scale": scales}
    groups = weight.view(len(weight), -1, _GROUP_SIZE)
    scales = groups.abs().amax(2, keepdim=True) / 7
    codes = (groups.float() / scales).round()
    groups.copy_(codes * scales)
    nibbles = (codes + 8).to(torch.uint8).view(len(weight), -1, 2)
    packed = (nibbles[..., 0] | nibbles[..., 1] << 4).view(torch.int32)
    return {"_packed": packed, "_scale": scales[..., 0].contiguous(), "_shape": torch.tensor(weight.shape)}


def describe_format(kind: str) -> dict[str, Any]:
    if kind not in _QUANTIZED:
        return {}
    layout, weights = _QUANTIZED[kind]
    groups = {"all": {"targets": ["Linear"], "weights": weights | {"symmetric": True, "dynamic": False}}}
    common = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "ignore": ["lm_head"]}
    return {"quantization_config": common | {"format": layout, "config_groups": groups}}


def make_tokenizer(vocab_size: int) -> Any:
    """Every id has some text, so that detokenising costs what it would for a real model."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, *(f"Ġw{number}" for number in range(vocab_size - len(alphabet) - 1))]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


def measure_bandwidth(size: Size) -> float:
    """Bytes a second, read and written together, in a large copy."""
    source = torch.randint(256, (size.copy_bytes,), dtype=torch.uint8, device=size.device)
    copy, times = torch.empty_like(source), []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(5):
            copy.copy_(source)
        copy[0].item()
        times.append((time.perf_counter() - start) / 5)
    return 2 * size.copy_bytes / min(times)


if __name__ == "__main__":
    size_name, target, source = sys.argv[1:]
    prepare = write_random_model if source in ("bf16", *_QUANTIZED) else describe_trained_model
    print_figures(prepare(SIZES[size_name], Path(target), source))
