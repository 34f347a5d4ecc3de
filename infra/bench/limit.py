"""The most output tokens a second that this machine's arithmetic and memory allow for a workload."""

import json
import subprocess
import tempfile
from pathlib import Path

from workloads import Requests


def measure_machine() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("limits.c"), f"{folder}/limits"
        subprocess.run(["cc", "-O3", "-march=native", "-fopenmp", source, "-o", program], check=True)
        return json.loads(subprocess.check_output([program]))


def find_limit(model: str, dtype: str, requests: Requests, machine: dict[str, float]) -> float:
    """Over the longer of two times: all arithmetic at peak rate, and a read of the weights for each step."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config)
    tables = {id(module.weight) for module in empty.modules() if isinstance(module, torch.nn.Embedding)}
    body = sum(weight.numel() for weight in empty.base_model.parameters() if id(weight) not in tables)
    head = config.vocab_size * config.hidden_size
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    # Latent attention counts as its expanded form, and a recurrent layer only by its weights.
    head_sizes = config.qk_head_dim + config.v_head_dim if hasattr(config, "kv_lora_rank") else 2 * head_size
    num_recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
    per_key = 2 * (config.num_hidden_layers - num_recurrent) * config.num_attention_heads * head_sizes
    operations, tree = 0, {}
    for request in requests:
        node, num_shared = tree, 0
        for token_id in request["prompt"]:  # A shared prefix counts once.
            num_shared += token_id in node
            node = node.setdefault(token_id, {})
        computed = range(num_shared + 1, len(request["prompt"]) + request["max_tokens"])
        operations += 2 * body * len(computed) + per_key * sum(computed) + 2 * head * request["max_tokens"]
    peak = (dtype == "bfloat16" and machine["bf16_gflops"]) or machine["fp32_gflops"]
    lengths = [request["max_tokens"] for request in requests]
    num_bytes = max(lengths) * (body + head) * getattr(torch, dtype).itemsize
    return sum(lengths) / max(operations / peak / 1e9, num_bytes / machine["read_gb_per_s"] / 1e9)
