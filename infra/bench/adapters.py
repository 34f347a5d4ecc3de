"""The `chat` workload with 8 random adapters of rank 16 on every linear layer, against the same pool without them."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers

from shardstep import Pool, Sampling
from workloads import build_workloads

_NUM_ADAPTERS, _RANK = 8, 16


def load_random_adapters(pool: Pool, model: str, names: list[str]) -> None:
    config = peft.LoraConfig(r=_RANK, target_modules="all-linear")
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    with tempfile.TemporaryDirectory() as folder:
        for adapter in names:
            for name, weight in tuned.named_parameters():
                if ".lora_" in name:
                    torch.nn.init.normal_(weight, std=0.01)
            tuned.save_pretrained(folder)
            pool.load_adapter(adapter, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("examples", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    chats = build_workloads(args.model, args.questions, args.examples)["chat"]
    rates: dict[str, list[float]] = {"none": [], "adapters": []}
    with Pool(args.model, speculate="off", prefix_cache=False) as pool:
        load_random_adapters(pool, args.model, list(map(str, range(_NUM_ADAPTERS))))
        for name in [*rates] * args.turns:
            adapters = [str(place % _NUM_ADAPTERS) if name == "adapters" else None for place in range(len(chats))]
            rules = [
                Sampling(temperature=0, ignore_eos=True, max_tokens=chat["max_tokens"], adapter=adapter)
                for chat, adapter in zip(chats, adapters, strict=True)
            ]
            began = time.perf_counter()
            pool.generate([chat["prompt"] for chat in chats], rules)
            rates[name].append(sum(chat["max_tokens"] for chat in chats) / (time.perf_counter() - began))
    for name, own in rates.items():
        share = statistics.median(own) / statistics.median(rates["none"])
        print(f"{name}: {', '.join(f'{rate:.0f}' for rate in own)} tokens a second, {share:.0%}")


if __name__ == "__main__":
    main()
