"""Time one engine on some workloads, in that engine's own Python environment. `compare.py` runs this.

Reads a JSON job from standard input and prints a JSON line a workload. Loading and warm-up are not timed.
"""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from workloads import Requests

Generate = Callable[[Requests], list[int]]
"""Returns how many tokens each request got."""

RESULT_MARK = "result: "


@contextmanager
def shardstep_engine(model: str, dtype: str = "bfloat16", **options: Any) -> Iterator[Generate]:
    from shardstep import Pool, Sampling

    with Pool(model, dtype=dtype, **options) as pool:

        def generate(requests: Requests) -> list[int]:
            samplings = [Sampling(temperature=0, ignore_eos=True, max_tokens=r["max_tokens"]) for r in requests]
            results = pool.generate([request["prompt"] for request in requests], samplings)
            return [result.usage.completion_tokens for result in results]

        yield generate


@contextmanager
def transformers_engine(model: str, dtype: str = "bfloat16") -> Iterator[Generate]:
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

        yield generate


@contextmanager
def vllm_engine(model: str, dtype: str = "bfloat16", eager: bool = True) -> Iterator[Generate]:
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", ",".join(map(str, sorted(os.sched_getaffinity(0)))))
    from vllm import LLM, SamplingParams

    llm = LLM(model, dtype=dtype, max_model_len=2048, enforce_eager=eager)

    def generate(requests: Requests) -> list[int]:
        prompts = [{"prompt_token_ids": request["prompt"]} for request in requests]
        params = [SamplingParams(temperature=0, ignore_eos=True, max_tokens=r["max_tokens"]) for r in requests]
        return [len(result.outputs[0].token_ids) for result in llm.generate(prompts, params, use_tqdm=False)]

    yield generate


@contextmanager
def llama_cpp_engine(model: str, server: str = "llama-server", slots: int = 32, flags: str = "") -> Iterator[Generate]:
    """`model` is a GGUF file. Few slots win on `fewshot`, since a slot reuses only its own prefix."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    threads = len(os.sched_getaffinity(0))
    flags += f" --host 127.0.0.1 --port {port} -np {slots} -c {slots * 1024} -t {threads} --threads-http 72"
    command = [server, "-m", model, *flags.split()]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    local = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(request: dict[str, Any]) -> int:
        body = {"prompt": request["prompt"], "n_predict": request["max_tokens"], "ignore_eos": True}
        body |= {"temperature": 0, "samplers": ["top_k"], "top_k": 1}
        with local.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as reply:
            return int(json.load(reply)["tokens_predicted"])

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
            yield lambda requests: list(clients.map(complete, requests))
    finally:
        process.kill()


@contextmanager
def openvino_engine(model: str, compute: str = "bf16", cache: str = "bf16") -> Iterator[Generate]:
    """`model` is an exported folder. The cache's precision is set because the default is 8-bit, which is other work."""
    import numpy
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 2, True
    properties = {"INFERENCE_PRECISION_HINT": compute, "KV_CACHE_PRECISION": cache}
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)

    def generate(requests: Requests) -> list[int]:
        prompts = [openvino.Tensor(numpy.array([request["prompt"]], dtype=numpy.int64)) for request in requests]
        configs = [genai.GenerationConfig(max_new_tokens=r["max_tokens"], ignore_eos=True) for r in requests]
        return [len(result.m_generation_ids[0]) for result in pipeline.generate(prompts, configs)]

    yield generate


ENGINES: dict[str, Any] = {
    "shardstep": shardstep_engine,
    "transformers": transformers_engine,
    "vllm": vllm_engine,
    "llama.cpp": llama_cpp_engine,
    "openvino": openvino_engine,
}


def main() -> None:
    job = json.load(sys.stdin)
    workloads = job["workloads"]
    with ENGINES[job["engine"]](**job["settings"]) as generate:
        generate(workloads.pop("warmup"))
        for name, requests in workloads.items():
            started = time.perf_counter()
            counts = generate(requests)
            seconds = time.perf_counter() - started
            if sorted(counts) != sorted(request["max_tokens"] for request in requests):
                raise SystemExit(f"{job['engine']} did not generate the requested tokens on {name}.")
            print(RESULT_MARK + json.dumps([name, sum(counts) / seconds]), flush=True)


if __name__ == "__main__":
    main()
