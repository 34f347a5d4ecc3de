"""A small request's time between tokens beside one costly request with 128 choices, against 128 plain choices.

The loads take turns on one pool. A load that ends early, as the regex does at llguidance's bounds, is sent again.
"""

import argparse
import random
import statistics
import string
import time
from dataclasses import replace
from itertools import pairwise

from shardstep import Pool, Sampling

_PLAIN = Sampling(n=128, max_tokens=400, ignore_eos=True, seed=1)


def make_loads(vocab_size: int) -> dict[str, Sampling]:
    rng = random.Random(0)
    stops = ["".join(rng.choices(string.ascii_lowercase + " ", k=256)) for _ in range(64)]
    return {
        "plain": _PLAIN,
        "stop_token_ids": replace(_PLAIN, stop_token_ids=range(vocab_size - 152), min_tokens=400),
        "logit_bias": replace(_PLAIN, logit_bias={token_id: rng.random() for token_id in range(vocab_size)}),
        "regex": replace(_PLAIN, regex=r"(\w{1,40}\s?){1,400}"),
        "stop": replace(_PLAIN, stop=stops),
        "top_k": replace(_PLAIN, top_k=vocab_size - 152),
    }


def measure(pool: Pool, load: Sampling, num_tokens: int) -> list[float]:
    """The bystander's gaps, in seconds."""
    costly = pool.submit("Once upon a time", load)
    next(iter(costly))
    bystander = pool.submit("The sea", Sampling(max_tokens=num_tokens + 1, ignore_eos=True, timestamps=True))
    while not bystander.done():
        costly = pool.submit("Once upon a time", load) if costly.done() else costly
        time.sleep(0.02)
    costly.cancel()
    return [later - earlier for earlier, later in pairwise(bystander.result().choices[0].timestamps or ())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vocab-size", type=int, default=49_152)
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    loads = make_loads(args.vocab_size)
    gaps: dict[str, list[float]] = {name: [] for name in loads}
    with Pool(args.model, speculate="off") as pool:
        pool.submit("a", Sampling(regex="a")).result()  # The rank indexes the vocabulary.
        for name in [*loads] * args.turns:
            gaps[name] += measure(pool, loads[name], args.tokens)
    for name, own in gaps.items():
        mean = statistics.mean(own)
        print(
            f"{name}: mean {1000 * mean:.1f} ms, {mean / statistics.mean(gaps['plain']):.2f} times plain; "
            f"median {1000 * statistics.median(own):.1f}, longest {1000 * max(own):.1f}"
        )


if __name__ == "__main__":
    main()
