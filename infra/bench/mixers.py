"""Random models of about 500M parameters, one with recurrent layers and one with latent attention.

It prints each one's share of the machine's limit on `single` and `chat`, and how a token's time and the cache's memory
grow with the context.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import psutil
import torch
import transformers

from limit import find_limit, measure_machine
from shardstep import Pool, Sampling
from workloads import Requests, build_workloads

_TOKENISER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMMON = {"vocab_size": 49152, "num_hidden_layers": 24, "hidden_size": 1024, "max_position_embeddings": 16384}
MODELS = {
    # The layers of Qwen3.5-0.8B.
    "qwen3_5_text": {
        **{"intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 16, "tie_word_embeddings": True},
    },
    # The heads of DeepSeek-V3 as a rank has them at tp=8, in dense layers.
    "deepseek_v3": {
        **{"intermediate_size": 3584, "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 768},
        **{"first_k_dense_replace": 24, "tie_word_embeddings": True},
    },
}


def save_random(model_type: str, folder: str) -> int:
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(model_type, **_COMMON, **MODELS[model_type])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = 0.02 * torch.randn(1 << 20)
    for weight in model.requires_grad_(False).parameters():
        for part in weight.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + (weight.dim() == 1))
    model.save_pretrained(folder)
    return model.num_parameters()


def measure_rate(pool: Pool, requests: Requests) -> float:
    rules = [Sampling(temperature=0, ignore_eos=True, max_tokens=request["max_tokens"]) for request in requests]
    began = time.perf_counter()
    pool.generate([request["prompt"] for request in requests], rules)
    return sum(request["max_tokens"] for request in requests) / (time.perf_counter() - began)


def print_growth(pool: Pool, lengths: list[int]) -> None:
    rank, sampling = psutil.Process(pool.status().workers[0].pid), Sampling(max_tokens=24, timestamps=True)
    for length in lengths:
        times = pool.submit([index % 40_000 for index in range(length)], sampling).result().choices[0].timestamps
        gap = statistics.median(later - earlier for earlier, later in pairwise(times or ()))
        print(f"  at {length:,} tokens: {1000 * gap:.1f} ms a token, {rank.memory_info().rss >> 20:,} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("examples", type=Path)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--only", nargs="*", default=["single", "chat"])
    parser.add_argument("--lengths", type=int, nargs="*", default=[1000, 10_000])
    args = parser.parse_args()
    workloads = build_workloads(_TOKENISER, args.questions, args.examples)
    for model_type in args.models:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{model_type}, {save_random(model_type, folder) / 1e6:.0f}M parameters", flush=True)
            with Pool(folder, speculate="off") as pool:
                print_growth(pool, args.lengths)
                for name in args.only:
                    limit = find_limit(folder, "bfloat16", workloads[name], measure_machine())
                    rate = measure_rate(pool, workloads[name])
                    print(f"  {name}: {rate:.1f} tokens a second, {rate / limit:.0%} of the limit", flush=True)


if __name__ == "__main__":
    main()
