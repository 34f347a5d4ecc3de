"""Loading a model on transformers' own modules, and checking that the paged cache does not change its logprobs.

Such a model can run and still be wrong: it may mix tokens outside attention, or keep its own count of positions.
"""

from typing import Any

import torch
from torch import Tensor

from shardstep.engine.cache.paged import PagedCache, lay_out_page
from shardstep.engine.collectives.interface import Solo
from shardstep.engine.core.limits import CacheShape, Limits
from shardstep.engine.core.messages import Admit, Sample
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.core.scheduler import Scheduler
from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.interface import Kernels
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.model.fallback import FallbackDecoder, load_modules
from shardstep.engine.spec.model import DType, FallbackSpec
from shardstep.engine.step.runner import ModelRunner, RunnerConfig
from shardstep.engine.system.device import CPU

# These sizes give chunks that end inside pages, and a step with the end of one prompt and the start of the next.
_PAGE_SIZE = 4
_LIMITS = Limits(max_batch_tokens=17, max_batch_requests=2, prefix_cache=False)
_PROMPT_LENGTHS = (44, 23)
# The allowed mean error of a logprob, as a share of the logits' standard deviation. Rounding to 16 bits is coarse:
# a correct run in bfloat16 differs by 0.03 for SmolLM2 and by 0.075 for GPT-2.
_TOLERANCE = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.08}


def load_fallback(
    spec: FallbackSpec, checkpoint: Checkpoint, dtype: DType, kernels: Kernels[Any], compiles: bool = False
) -> FallbackDecoder:
    model = load_modules(spec, checkpoint, dtype, kernels.device)
    generator = torch.Generator().manual_seed(0)
    prompts = [
        torch.randint(spec.vocab_size, (min(length, spec.max_positions - 1),), generator=generator)
        for length in _PROMPT_LENGTHS
    ]
    try:
        logits = [model(prompt[None].to(kernels.device)).logits[0, :-1] for prompt in prompts]
        expected = torch.cat(logits).float().log_softmax(1).cpu()
        decoder = FallbackDecoder(model, spec, kernels)
        samples = _score(decoder, spec, kernels, prompts)
        found = torch.tensor([torch.nan if sample.logprob is None else sample.logprob for sample in samples])
        wanted = expected.gather(1, torch.cat([prompt[1:] for prompt in prompts])[:, None])[:, 0]
        error = float((found - wanted).abs().mean())
        if not error <= _TOLERANCE[dtype] * float(expected.nan_to_num(neginf=0).std(1).mean()):
            raise EngineError(
                f"its logprobs would differ from those of its own forward pass, by {error:.2g} on average"
            )
    except Exception as error:
        cause = str(error) if isinstance(error, EngineError) else f"{type(error).__name__}: {error}"
        raise EngineError(f"{type(model).__name__} cannot run on a paged cache: {cause}.") from error
    kernels.weight_bytes += sum(parameter.nbytes for parameter in model.parameters())
    if compiles:
        decoder.compile()
    return decoder


def _score(decoder: FallbackDecoder, spec: FallbackSpec, kernels: Kernels[Any], prompts: list[Tensor]) -> list[Sample]:
    page_size = _PAGE_SIZE if kernels.device == CPU else kernels.page_size
    layout = lay_out_page(decoder.layers, kernels, page_size)
    shape = CacheShape(page_size, layout.layer_groups.windows, sum(_PROMPT_LENGTHS) * len(layout.layer_groups.windows))
    runner = ModelRunner(
        decoder, spec, PagedCache(layout, shape, kernels.device), kernels, Solo(kernels.device), _LIMITS, RunnerConfig()
    )
    scheduler, rule, samples = Scheduler(_LIMITS, shape), SamplingRule(num_prompt_alternatives=0), []
    for index, prompt in enumerate(prompts):
        scheduler.apply(Admit(index, prompt.tolist(), len(prompt), len(prompt) + 1, rule))
    while not scheduler.is_idle:
        plan = scheduler.plan()
        samples += [scored.sample for scored in scheduler.commit(plan, runner.launch(plan)()).scored]
    return samples
