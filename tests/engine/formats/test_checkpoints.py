"""Checkpoints that each format's own library wrote give the logits of their dequantised values."""

import pytest
import torch
from safetensors.torch import load_file

from shardstep.cluster.api.options import Options
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.identity import identify, name_changes
from shardstep.cluster.models.layout import read_json
from shardstep.cluster.models.resolve import resolve_model
from support.models import edit_json
from support.quantised import CASES, CHECKPOINTS, PROMPT, changed_copy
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


@pytest.mark.parametrize(
    "case", ["awq", "gptq", "gptq_desc_act", "gptq_v2_dynamic", "ct_mixed", "ct_nvfp4", "fp8_blocks", "mxfp4"]
)
def test_bits_do_not_depend_on_mates_chunks_threads_or_tp(case):
    prompts = [PROMPT * 3, PROMPT[:1], PROMPT[2:]]

    def run(is_together, **options):
        with running_group(str(CHECKPOINTS / case), dtype="bfloat16", cache_tokens=256, **options) as group:
            batches = [prompts] if is_together else [[prompt] for prompt in prompts]
            outcomes = [each for batch in batches for each in group.generate(batch, 6, temperature=0.9, seed=7)]
        assert all(rank.is_exact for rank in group.ready)
        return [(outcome.tokens, outcome.logprobs) for outcome in outcomes]

    alone = run(False)
    for options in ({"cores": 2}, {"tp": 2, "max_batch_tokens": 5}, {"tp": 5, "page_size": 3}):
        assert run(True, **options) == alone, options


def test_the_zeros_of_gptq_v1_borrow_from_their_neighbours(tmp_path):
    """GPTQModel takes 0x11111111 from each word, so a zero of 0 changes the next field too."""

    def run(version, offset):
        def set_zeros(stored):
            for name in filter(lambda name: name.endswith("qzeros"), stored):
                stored[name].fill_(0x78078870 - offset)

        folder = changed_copy("gptq", tmp_path / version, {"checkpoint_format": version}, set_zeros)
        with running_group(folder, dtype="float32", cache_tokens=256) as group:
            return group.generate([PROMPT], 1)[0].logits[len(PROMPT) - 1]

    assert torch.equal(run("gptq", 0x11111111), run("gptq_v2", 0))


def test_the_early_files_of_compressed_tensors_load(tmp_path):
    def add_unused_tensors(stored):
        stored["model.layers.0.self_attn.o_proj.weight_g_idx"] = torch.full((96,), -1, dtype=torch.int32)
        stored["model.layers.0.self_attn.o_proj.weight_zero_point"] = torch.zeros(64, 3, dtype=torch.int8)

    settings = read_json(CHECKPOINTS / "ct_w4a16" / "config.json")["quantization_config"]
    changes = {"quantization_config": None, "compression_config": settings | {"sparsity_config": {"format": "dense"}}}
    with running_group(changed_copy("ct_w4a16", tmp_path, None, add_unused_tensors, **changes)) as group:
        found = group.generate([PROMPT], 1)[0].logits[len(PROMPT) - 1]
    torch.testing.assert_close(found, load_file(tmp_path / "logits.expected")["logits"][-1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["modelopt_fp8", "modelopt_fp4", "modelopt_mixed"])
def test_modelopt_goes_by_its_quant_algo_under_any_name(tmp_path, method):
    renamed = resolve_model(changed_copy("modelopt_mixed", tmp_path, {"quant_method": method}), Options())
    assert renamed.spec == resolve_model(str(CHECKPOINTS / "modelopt_mixed"), Options()).spec


def test_the_file_beside_the_config_is_part_of_the_identity(tmp_path):
    folder = changed_copy("modelopt_nvfp4", tmp_path)
    before = identify(ModelFiles(folder, None, False))
    edit_json(tmp_path / "hf_quant_config.json", quantization={"quant_algo": "FP8"})
    after = identify(ModelFiles(folder, None, False))
    assert name_changes(before.files, after.files) == "hf_quant_config.json has changed"


def test_a_quantised_float16_checkpoint_runs_in_bfloat16_on_a_cpu(tmp_path):
    model = resolve_model(changed_copy("awq", tmp_path, dtype="float16"), Options())
    assert [model.choose_dtype("auto", on_gpus) for on_gpus in (False, True)] == ["bfloat16", "float16"]
