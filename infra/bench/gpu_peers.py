"""Time another engine for infra/gpu-check: `gpu_peers.py 8b|tiny FOLDER vllm|transformers TP`."""

import gc
import sys
import time
from collections.abc import Iterator
from typing import Any

from gpu_workload import (
    SIZES,
    Figures,
    Requests,
    Size,
    make_requests,
    measure_decoding,
    measure_throughput,
    print_figures,
)

_PATIENCE_SECONDS = 10


def time_vllm(size: Size, folder: str, tp: int) -> Iterator[Figures]:
    import vllm

    llm = vllm.LLM(folder, tensor_parallel_size=tp)
    yield {"version": vllm.__version__}

    def generate(requests: Requests) -> int:
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        rules = [vllm.SamplingParams(temperature=0, ignore_eos=True, max_tokens=length) for _, length in requests]
        return sum(len(result.outputs[0].token_ids) for result in llm.generate(prompts, rules, use_tqdm=False))

    def time_answer(prompt: list[int], length: int) -> float:
        start = time.perf_counter()
        generate([(prompt, length)])
        return time.perf_counter() - start

    def time_decoding(prompt: list[int], length: int) -> float:
        """The reversed prompt takes as long to its first token, and shares no cached prefix."""
        return time_answer(prompt, length) - time_answer(prompt[::-1], 1)

    generate(make_requests(size, -1))
    yield measure_decoding(size, time_decoding)
    yield measure_throughput(size, generate)


def time_transformers(size: Size, folder: str) -> Iterator[Figures]:
    """Gives the figures of the best of a few settings. It takes flash attention by itself where that is installed."""
    import torch
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    model = model.to(size.device).requires_grad_(False)
    room = {"num_blocks": 64, "max_batch_tokens": 64} if size.device == "cpu" else {"max_memory_percent": 0.5}
    settings: list[dict[str, Any]] = [{"max_batch_tokens": 512}, {}]
    if size.device == "cuda":
        settings.append({"max_batch_tokens": 512, "use_cuda_graph": True, "use_async_batching": True})
    best = 0.0
    for setting in settings:
        with model.continuous_batching_context_manager(
            generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(**setting | room),
        ) as manager:

            def generate(requests: Requests, manager: Any = manager) -> int:
                for prompt, length in requests:
                    manager.add_request(prompt, max_new_tokens=length)
                return sum(len(manager.get_result(timeout=300).generated_tokens) for _ in requests)

            generate([(prompt, 4) for prompt, _ in make_requests(size, -1)[:8]])
            figures = measure_throughput(size, generate, _PATIENCE_SECONDS)
        if figures["throughput"] > best:
            best = figures["throughput"]
            yield figures | {"setting": setting, "attention": model.config._attn_implementation}
        del manager, generate
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    size_name, path, engine, ranks = sys.argv[1:]
    chosen = SIZES[size_name]
    print_figures(time_vllm(chosen, path, int(ranks)) if engine == "vllm" else time_transformers(chosen, path))
