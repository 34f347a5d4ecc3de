"""Checkpoints that each format's own library wrote give the logits of their dequantised values."""

import pytest
import torch
from safetensors.torch import load_file

from support.quantised import CASES, CHECKPOINTS, PROMPT
from support.ranks import running_group

BY_ROWS = {"on_one_node": False, "exact": False}
WAYS = {"1": {"tp": 1}, "2": {"tp": 2}, "3": {"tp": 3}, "2 rows": {"tp": 2, **BY_ROWS}, "3 rows": {"tp": 3, **BY_ROWS}}
REORDERED = ("ct_actorder", "gptq_desc_act")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_the_logits_of_its_dequantised_values(case, way):
    options = {"dtype": "float32", "cache_tokens": 256, "max_batch_tokens": 40, "prefix_cache": False} | WAYS[way]
    with running_group(str(CHECKPOINTS / case), **options) as group:
        outcomes = group.generate([PROMPT[: last + 1] for last in range(len(PROMPT))], 1)
    found = torch.stack([outcome.logits[last] for last, outcome in enumerate(outcomes)])
    torch.testing.assert_close(found, load_file(CHECKPOINTS / case / "logits.expected")["logits"], atol=1e-4, rtol=0)
    assert group.ranks[0].shard.weights.sharding.splits_rows == ("rows" in way and case not in REORDERED)
