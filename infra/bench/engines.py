"""Time one engine on some workloads, in that engine's own Python environment. `compare.py` runs this.

Reads a JSON job from standard input and prints a JSON line a figure. Loading and warm-up are not timed.
"""

import argparse
import json
import math
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from workloads import Requests

RESULT_MARK = "result: "
Times = list[list[float]]
"""For each request, when each of its tokens came, by `time.perf_counter`."""


class Engine(NamedTuple):
    generate: Callable[[Requests], list[int]]
    """All at once. Returns how many tokens each request got."""
    follow: Callable[[Requests], Times] | None = None
    """Each request at the time that its `due` gives."""


def follow_on_threads(stream: Callable[[dict[str, Any]], Iterable[int]]) -> Callable[[Requests], Times]:
    """`stream` gives the number of tokens in each chunk."""

    def read(request: dict[str, Any]) -> list[float]:
        time.sleep(max(request["due"] - time.perf_counter(), 0))
        return [now for size in stream(request) for now in [time.perf_counter()] * size]

    def follow(requests: Requests) -> Times:
        with ThreadPoolExecutor(len(requests)) as threads:
            return list(threads.map(read, requests))

    return follow


def follow_by_steps(
    add: Callable[[int, dict[str, Any]], object], step: Callable[[], Iterable[tuple[int, int]]]
) -> Callable[[Requests], Times]:
    """`step` gives the numbers of requests, each with its count of new tokens."""

    def follow(requests: Requests) -> Times:
        times, added, owed = [[] for _ in requests], 0, 0
        while owed or added < len(requests):
            if not owed:
                time.sleep(max(requests[added]["due"] - time.perf_counter(), 0))
            while added < len(requests) and requests[added]["due"] <= time.perf_counter():
                add(added, requests[added])
                owed, added = owed + requests[added]["max_tokens"], added + 1
            for number, size in step() if owed else ():
                times[number] += [time.perf_counter()] * size
                owed -= size
        return times

    return follow


@contextmanager
def serving(program: Sequence[str] = (), **options: Any) -> Iterator[tuple[int, str]]:
    """The process id and the address of a `shardstep serve` with those options. `program` stands in for it."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [*(program or [Path(sys.executable).with_name("shardstep")]), "serve", "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if "Serving on" in line:
                    break
                print(line, end="", file=sys.stderr)
            else:
                raise SystemExit("The server did not start.")
            yield server.pid, line.split()[-1]
        finally:
            server.terminate()


@contextmanager
def shardstep_engine(
    model: str, dtype: str, over_grpc: bool = False, sampling: dict[str, Any] | None = None, **options: Any
) -> Iterator[Engine]:
    """Without speculation, as for the peers: text that is forced past its end repeats itself, and flatters look-up."""
    import shardstep

    options = {"speculate": "off"} | options

    def rule(request: dict[str, Any]) -> Any:
        return shardstep.Sampling(ignore_eos=True, max_tokens=request["max_tokens"], **sampling or {"temperature": 0})

    def generate(requests: Requests) -> list[int]:
        results = pool.generate([request["prompt"] for request in requests], list(map(rule, requests)))
        return [result.usage.completion_tokens for result in results]

    with ExitStack() as stack:
        if over_grpc:
            _, address = stack.enter_context(serving(model=model, dtype=dtype, **options))
        pool = stack.enter_context(
            shardstep.Client(address) if over_grpc else shardstep.Pool(model, dtype=dtype, **options)
        )
        yield Engine(
            generate, follow_on_threads(lambda r: (len(c.token_ids) for c in pool.stream(r["prompt"], rule(r))))
        )


@contextmanager
def transformers_engine(model: str, dtype: str) -> Iterator[Engine]:
    import torch
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    with loaded.continuous_batching_context_manager(
        generation_config=GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=ContinuousBatchingConfig(num_blocks=1024, page_size=32, max_batch_tokens=256),
    ) as manager:

        def generate(requests: Requests) -> list[int]:
            for request in requests:
                manager.add_request(request["prompt"], max_new_tokens=request["max_tokens"])
            return [len(manager.get_result(timeout=900).generated_tokens) for _ in requests]

        yield Engine(generate)


@contextmanager
def vllm_engine(model: str, dtype: str, eager: bool = True) -> Iterator[Engine]:
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", ",".join(map(str, sorted(os.sched_getaffinity(0)))))
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import RequestOutputKind

    llm = LLM(model, dtype=dtype, enforce_eager=eager)

    def read(request: dict[str, Any], **more: Any) -> tuple[Any, Any]:
        rule = SamplingParams(temperature=0, ignore_eos=True, max_tokens=request["max_tokens"], **more)
        return {"prompt_token_ids": request["prompt"]}, rule

    def generate(requests: Requests) -> list[int]:
        prompts, rules = map(list, zip(*map(read, requests), strict=True))
        return [len(result.outputs[0].token_ids) for result in llm.generate(prompts, rules, use_tqdm=False)]

    def add(number: int, request: dict[str, Any]) -> None:
        llm.llm_engine.add_request(f"r{number}", *read(request, output_kind=RequestOutputKind.DELTA))

    def step() -> list[tuple[int, int]]:
        return [(int(each.request_id[1:]), len(each.outputs[0].token_ids)) for each in llm.llm_engine.step()]

    yield Engine(generate, follow_by_steps(add, step))


@contextmanager
def llama_cpp_engine(model: str, dtype: str, server: str, slots: int, flags: str = "") -> Iterator[Engine]:
    """`model` is a GGUF file, in that dtype. Few slots win on `fewshot`, since a slot reuses only its own prefix."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    threads = len(os.sched_getaffinity(0))
    flags += f" --host 127.0.0.1 --port {port} -np {slots} -c {slots * 1024} -t {threads} --threads-http 72"
    command = [server, "-m", model, *flags.split()]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    local = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(request: dict[str, Any], **more: Any) -> Any:
        body = {"prompt": request["prompt"], "n_predict": request["max_tokens"], "ignore_eos": True}
        body |= {"temperature": 0, "samplers": ["top_k"], "top_k": 1, **more}
        return local.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())

    def complete(request: dict[str, Any]) -> int:
        with post(request) as reply:
            return int(json.load(reply)["tokens_predicted"])

    def stream(request: dict[str, Any]) -> Iterator[int]:
        with post(request, stream=True) as reply:
            totals = (json.loads(line[5:])["tokens_predicted"] for line in reply if line.startswith(b"data:"))
            before = 0
            for total in totals:
                yield total - before
                before = total

    try:
        while True:
            try:
                local.open(f"http://127.0.0.1:{port}/health").close()
                break
            except OSError:
                if process.poll() is not None:
                    raise SystemExit(f"llama-server exited: {' '.join(command)}") from None
                time.sleep(0.2)
        with ThreadPoolExecutor(64) as clients:
            yield Engine(lambda requests: list(clients.map(complete, requests)), follow_on_threads(stream))
    finally:
        process.kill()


@contextmanager
def openvino_engine(model: str, dtype: str, compute: str | None = None, step_tokens: int = 256) -> Iterator[Engine]:
    """`model` is an exported folder. The cache's precision is set because the default is 8-bit, which is other work."""
    import numpy
    import openvino
    import openvino_genai as genai

    scheduler, short = genai.SchedulerConfig(), dtype.replace("float", "f")
    scheduler.cache_size, scheduler.enable_prefix_caching = 2, True
    scheduler.max_num_batched_tokens = step_tokens
    properties = {"INFERENCE_PRECISION_HINT": compute or short, "KV_CACHE_PRECISION": short}
    pipeline, handles, ids = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties), {}, count(1 << 20)

    def read(request: dict[str, Any]) -> tuple[Any, Any]:
        rule = genai.GenerationConfig(max_new_tokens=request["max_tokens"], ignore_eos=True)
        return openvino.Tensor(numpy.array([request["prompt"]], dtype=numpy.int64)), rule

    def generate(requests: Requests) -> list[int]:
        prompts, rules = map(list, zip(*map(read, requests), strict=True))
        return [len(result.m_generation_ids[0]) for result in pipeline.generate(prompts, rules)]

    def add(number: int, request: dict[str, Any]) -> None:
        handles[number] = pipeline.add_request(next(ids), *read(request))

    def step() -> Iterator[tuple[int, int]]:
        pipeline.step()
        for number, handle in handles.items():
            while handle.can_read():
                yield from ((number, len(output.generated_ids)) for output in handle.read().values())

    yield Engine(generate, follow_by_steps(add, step))


ENGINES: dict[str, Any] = {
    "shardstep": shardstep_engine,
    "transformers": transformers_engine,
    "vllm": vllm_engine,
    "llama.cpp": llama_cpp_engine,
    "openvino": openvino_engine,
}


def measure(engine: Engine, name: str, requests: Requests) -> tuple[list[int], dict[str, float]]:
    """The counts of tokens, and the figures."""
    began = time.perf_counter()
    if name != "poisson":
        counts = engine.generate(requests)
        seconds = time.perf_counter() - began
        return counts, {name: 1000 * seconds if name == "long" else sum(counts) / seconds}
    times = engine.follow([request | {"due": began + request["at"]} for request in requests])
    firsts = [own[0] - began - request["at"] for own, request in zip(times, requests, strict=True)]
    gaps = [later - earlier for own in times for earlier, later in pairwise(own)]
    tails = {"first token": firsts, "between tokens": gaps}
    return list(map(len, times)), {
        name: 1000 * sorted(each)[math.ceil(len(each) * 0.99) - 1] for name, each in tails.items()
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    job = json.load(sys.stdin)
    workloads = job["workloads"]
    with ENGINES[job["engine"]](**job["settings"]) as engine:
        engine.generate(workloads.pop("warmup"))
        for name, requests in workloads.items():
            counts, figures = measure(engine, name, requests)
            if sorted(counts) != sorted(request["max_tokens"] for request in requests):
                raise SystemExit(f"{job['engine']} did not generate the requested tokens on {name}.")
            for figure in figures.items():
                print(RESULT_MARK + json.dumps(figure), flush=True)


if __name__ == "__main__":
    main()
