"""Time one engine on a Llama with random weights: `gpu_speed.py shardstep|transformers 8b|tiny`.

Rates are output tokens a second. `throughput` is for a batch that arrives at once, prefill included; `decode_rate` is
for one request, from its first token to its last. Every run has new prompts, the same for both engines.
"""

import gc
import json
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers

from shardstep.cluster.models.families import FAMILIES
from shardstep.cluster.replicas.channel import Channel
from shardstep.engine.core.limits import Limits
from shardstep.engine.core.messages import Admit, Report
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.spec.memory import CacheBudget
from shardstep.worker.config import GroupConfig, RankPlacement
from shardstep.worker.rendezvous import Listeners
from shardstep.worker.session import Session
from shardstep.worker.shard import Shard
from shardstep.worker.wire import Stop

Requests = list[tuple[list[int], int]]
_NUM_RUNS = 3
_MAX_DIFFERENCE = 0.15  # As a share of the spread of the logprobs. Both sides round to bf16, in different places.
_PEER_SECONDS = 10  # A setting that takes longer than this for one run is not run again.


class Size(NamedTuple):
    config: dict[str, int]
    device: str
    num_requests: int
    prompt_lengths: tuple[int, int]
    output_lengths: tuple[int, int]
    copy_bytes: int


def _llama(vocabulary: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict[str, int]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip(names, (vocabulary, hidden, mlp, layers, heads), strict=True), num_key_value_heads=kv_heads)


SIZES = {
    "8b": Size(_llama(128256, 4096, 14336, 32, 32, 8), "cuda", 128, (32, 256), (64, 192), 4 << 30),
    "tiny": Size(_llama(512, 64, 128, 2, 4, 2), "cpu", 4, (4, 16), (4, 8), 16 << 20),
}


def make_model(size: Size) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**size.config, max_position_embeddings=8192, eos_token_id=None)
    with torch.device(size.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def make_requests(size: Size, run: int) -> Requests:
    lengths, tokens, ids = random.Random(0), random.Random(run), range(size.config["vocab_size"])
    return [
        (tokens.choices(ids, k=lengths.randint(*size.prompt_lengths)), lengths.randint(*size.output_lengths))
        for _ in range(size.num_requests)
    ]


def measure_throughput(size: Size, generate: Callable[[Requests], int], patience: float) -> dict[str, Any]:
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


class _Weights(Checkpoint):
    def __init__(self, model: Any) -> None:
        self._tensors = {name.removeprefix("model."): tensor for name, tensor in model.state_dict().items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: tuple[int, ...], run: range | None = None, axis: int = 0) -> torch.Tensor:
        whole: torch.Tensor = self._tensors[name]
        return whole if run is None else whole.narrow(axis, run.start, len(run))


class Engine:
    """A rank on a thread, driven over its socket as a pool would, but for text."""

    def __init__(self, model: Any, size: Size, **options: Any) -> None:
        class ShardFromMemory(Shard):
            def open_checkpoint(self) -> Checkpoint:
                return _Weights(model)

        spec, limits = FAMILIES["llama"](model.config), Limits(2048, 256, admission_margin=0.02)
        budget = CacheBudget(0.9, 4096 if size.device == "cpu" else None)
        config = GroupConfig(spec, (), "bfloat16", 1, "auto", limits, budget, None, **options)
        shard = ShardFromMemory(config, RankPlacement(0, "127.0.0.1", (0,), gpu=0 if size.device == "cuda" else None))
        listeners = Listeners(shard.placement.host)
        session = Session(shard, listeners.rendezvous, listeners)
        self.ready = session.warm_up(session.shape)
        self._thread = threading.Thread(target=session.run, daemon=True)
        self._thread.start()
        self._channel, self._next_id = Channel(listeners.rendezvous), 0
        self._reports = self._channel.reports()

    def run(self, requests: Requests, **rule: Any) -> Iterator[Report]:
        for prompt, length in requests:
            self._channel.send(Admit(self._next_id, prompt, len(prompt), len(prompt) + length, SamplingRule(**rule)))
            self._next_id += 1
        num_open = len(requests)
        while num_open:
            yield (report := next(self._reports))
            num_open -= sum(output.finish_reason is not None for output in report.outputs)

    def generate(self, requests: Requests) -> int:
        return sum(len(report.outputs) for report in self.run(requests))

    def decode_rate(self, prompt: list[int], length: int) -> float:
        times = [time.perf_counter() for report in self.run([(prompt, length)]) if report.outputs]
        return round((length - 1) / (times[-1] - times[0]), 1)

    def close(self) -> None:
        self._channel.send(Stop.ABORT)
        self._channel.close()
        self._thread.join()


@contextmanager
def running(model: Any, size: Size, **options: Any) -> Iterator[Engine]:
    gc.collect()
    torch.cuda.empty_cache()
    engine = Engine(model, size, **options)
    try:
        yield engine
    finally:
        engine.close()


def time_shardstep(size: Size) -> Iterator[dict[str, Any]]:
    bandwidth, model = measure_bandwidth(size), make_model(size)
    read_bytes = sum(tensor.nbytes for name, tensor in model.named_parameters() if "embed_tokens" not in name)
    yield {"bandwidth_gb_s": round(bandwidth / 1e9), "decode_limit": round(bandwidth / read_bytes, 1)}
    prompt, length = random.Random(-1).choices(range(size.config["vocab_size"]), k=size.prompt_lengths[1]), 128
    ids = torch.tensor([prompt], device=size.device)
    expected = model(ids).logits[0, :-1].float().log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].cpu()
    for name, options in (("default", {}), ("exact", {"exact": True})):
        start = time.perf_counter()
        with running(model, size, **options) as engine:
            figures = {"kernels": engine.ready.kernels, "load_seconds": round(time.perf_counter() - start, 1)}
            reports = engine.run([(prompt, 1)], num_prompt_alternatives=0)
            found = torch.tensor([scored.sample.logprob for report in reports for scored in report.scored])
            figures["mean_logprob_difference"] = difference = round(float((found - expected).abs().mean()), 4)
            if not difference < _MAX_DIFFERENCE * float(expected.std()):
                raise RuntimeError(f"The logprobs differ from those of transformers, by {difference} on average.")
            figures["decode_rate"] = statistics.median(engine.decode_rate(prompt, length) for _ in range(_NUM_RUNS))
            yield {name: figures | measure_throughput(size, engine.generate, float("inf"))}


def time_transformers(size: Size) -> Iterator[dict[str, Any]]:
    """It takes flash attention by itself where that is installed."""
    model = make_model(size)
    room = {"num_blocks": 64, "max_batch_tokens": 64} if size.device == "cpu" else {"max_memory_percent": 0.5}
    settings: dict[str, dict[str, Any]] = {"small_steps": {"max_batch_tokens": 512}, "default": {}}
    if size.device == "cuda":
        settings["graphs"] = {"max_batch_tokens": 512, "use_cuda_graph": True, "use_async_batching": True}
    for name, setting in settings.items():
        with model.continuous_batching_context_manager(
            generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(**setting | room),
        ) as manager:

            def generate(requests: Requests, manager: Any = manager) -> int:
                for prompt, length in requests:
                    manager.add_request(prompt, max_new_tokens=length)
                return sum(len(manager.get_result(timeout=300).generated_tokens) for _ in requests)

            generate([(prompt, 4) for prompt, _ in make_requests(size, -1)[:8]])
            attention = model.config._attn_implementation
            yield {name: {"attention": attention} | measure_throughput(size, generate, _PEER_SECONDS)}
        del manager, generate
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    so_far: dict[str, Any] = {}
    for more in {"shardstep": time_shardstep, "transformers": time_transformers}[sys.argv[1]](SIZES[sys.argv[2]]):
        so_far |= more
        print(json.dumps(so_far), flush=True)
