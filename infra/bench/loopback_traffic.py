"""Measure the bytes that two ranks exchange over gloo, for each token and layer, in rows of the hidden size.

It reads the counter of the loopback interface, so it includes TCP's headers and the control messages, and nothing else
on the machine may use loopback meanwhile. A row is in the pool's dtype.
"""

import argparse
import random
import sys
from pathlib import Path
from typing import Any

import psutil

from shardstep.engine.spec.model import dtype_bytes

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.ranks import running_group

_PROMPT_TOKENS, _DECODED_TOKENS = 256, 16


def count_bytes(group: Any, prompts: list[list[int]], num_tokens: int) -> int:
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    group.generate(prompts, num_tokens, num_alternatives=-1)
    return int(psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--exact", action="store_true")
    arguments = parser.parse_args()
    options = {"tp": 2, "dtype": arguments.dtype, "exact": arguments.exact, "prefix_cache": False}
    with running_group(arguments.model, on_one_node=False, **options) as group:
        spec = group.ranks[0].shard.config.spec
        row_bytes = spec.hidden_size * dtype_bytes(arguments.dtype) * len(spec.layers)
        prompt = random.Random(0).choices(range(spec.vocab_size), k=_PROMPT_TOKENS)
        print(f"Prefill: {count_bytes(group, [prompt], 1) / _PROMPT_TOKENS / row_bytes:.2f}")
        for count in (1, 8, 32):  # A prompt of one token makes every step a decode.
            sent = count_bytes(group, [[token] for token in prompt[:count]], _DECODED_TOKENS)
            print(f"Decode, {count} at once: {sent / count / _DECODED_TOKENS / row_bytes:.2f}")


if __name__ == "__main__":
    main()
