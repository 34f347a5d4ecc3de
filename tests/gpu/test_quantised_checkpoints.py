"""Quantised checkpoints on the Triton kernels: on a GPU if there is one, and otherwise in the interpreter."""

import pytest
import torch
from safetensors.torch import load_file

from support.quantised import CHECKPOINTS, PROMPT
from support.ranks import running_group


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gptq_desc_act", "mxfp4"])
def test_a_checkpoint_gives_the_logits_of_its_dequantised_values(case):
    options = {"dtype": "float32", "attention": "triton", "cache_tokens": 256, "max_batch_tokens": 8}
    with running_group(str(CHECKPOINTS / case), on_gpu=torch.cuda.is_available(), **options) as group:
        (outcome,) = group.generate([PROMPT], 1)
    expected = load_file(CHECKPOINTS / case / "logits.expected")["logits"][-1]
    torch.testing.assert_close(outcome.logits[len(PROMPT) - 1], expected, atol=1e-4, rtol=0)
