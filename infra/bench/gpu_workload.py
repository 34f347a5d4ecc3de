"""The model and the requests on which infra/gpu-check times every engine. A peer's Python imports this too.

Rates are output tokens a second. `throughput` is for a batch that arrives at once, prefill included; `decode_rate` is
for one request, from its first token to its last. Every run has new prompts, the same for all engines.
"""

import json
import random
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

Requests = list[tuple[list[int], int]]
"""Each request's prompt, and the length of its output."""
Figures = dict[str, Any]

_NUM_RUNS = 3
_DECODE_TOKENS = 128


class Size(NamedTuple):
    config: dict[str, int]
    device: str
    num_requests: int
    prompt_lengths: tuple[int, int]
    output_lengths: tuple[int, int]
    copy_bytes: int
    killed_tokens: int
    """The length of the answer during which a rank is killed. It must not end before the signal arrives."""


def llama(vocabulary: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict[str, int]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip(names, (vocabulary, hidden, mlp, layers, heads), strict=True), num_key_value_heads=kv_heads)


SIZES = {
    "8b": Size(llama(128256, 4096, 14336, 32, 32, 8), "cuda", 128, (32, 256), (64, 192), 4 << 30, 768),
    "tiny": Size(llama(512, 128, 256, 2, 4, 2), "cpu", 4, (4, 16), (4, 8), 16 << 20, 2000),
}


def make_prompt(size: Size, seed: int) -> list[int]:
    return random.Random(f"prompt {seed}").choices(range(size.config["vocab_size"]), k=size.prompt_lengths[1])


def make_requests(size: Size, run: int) -> Requests:
    lengths, tokens, ids = random.Random(0), random.Random(run), range(size.config["vocab_size"])
    return [
        (tokens.choices(ids, k=lengths.randint(*size.prompt_lengths)), lengths.randint(*size.output_lengths))
        for _ in range(size.num_requests)
    ]


def measure_decoding(size: Size, time_decoding: Callable[[list[int], int], float]) -> Figures:
    """`time_decoding` gives the seconds from the first token of an answer of that length to its last."""
    times = [time_decoding(make_prompt(size, run), _DECODE_TOKENS) for run in range(_NUM_RUNS)]
    return {"decode_rate": round((_DECODE_TOKENS - 1) / statistics.median(times), 1)}


def measure_throughput(size: Size, generate: Callable[[Requests], int], patience: float = float("inf")) -> Figures:
    """`generate` returns the number of output tokens. A run that takes longer than `patience` seconds is the last."""
    rates = []
    for run in range(_NUM_RUNS):
        requests, start = make_requests(size, run), time.perf_counter()
        count = generate(requests)
        seconds = time.perf_counter() - start
        if count != sum(length for _, length in requests):
            raise RuntimeError(f"The engine gave {count} tokens, which is not what was asked for.")
        rates.append(round(count / seconds, 1))
        if seconds > patience:
            break
    return {"throughput": statistics.median_high(rates), "runs": rates}


def print_figures(measurements: Iterable[Figures]) -> None:
    """Prints all the figures so far after each measurement, so that a crash or a timeout loses only the last."""
    so_far: Figures = {}
    try:
        for more in measurements:
            print(json.dumps(so_far := so_far | more), flush=True)
    except Exception as error:
        print(json.dumps(so_far | {"error": f"{type(error).__name__}: {error}"}), flush=True)
        raise
