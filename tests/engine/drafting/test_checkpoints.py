"""An MTP layer as copies of a model have it, and the memory that drafting takes."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardstep import Pool, ShardstepError
from shardstep.cluster import startup
from shardstep.cluster.api.options import resolve_options
from shardstep.cluster.plan import make_plan
from shardstep.engine.errors import EngineError
from shardstep.engine.spec.memory import RANK_OVERHEAD_BYTES
from support.models import random_ids
from support.mtp import add_mtp_layer
from support.ranks import running_group


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def answer(folder, **options):
    with running_group(str(folder), **options) as group:
        (outcome,) = group.generate([random_ids(9, 1)], 12)
    return {ready.drafter for ready in group.ready}, outcome.tokens, outcome.logprobs


def plan(folder, memory=1 << 30, **options):
    return make_plan(resolve_options({"model": str(folder), "tp": 2, "device": "cpu", **options}), memory)


def planned_bytes(folder, **options):
    return sum(rank.weight_bytes for rank in plan(folder, **options).ranks)


def test_a_damaged_mtp_layer_leaves_look_up_unless_it_was_asked_for(tmp_path, caplog):
    add_mtp_layer(tmp_path, "glm4_moe")
    lost = "layers.3.mlp.experts.11.down_proj.weight"
    edit_tensors(tmp_path, lambda tensors: {name: each for name, each in tensors.items() if lost not in name})
    assert answer(tmp_path, tp=2) == ({"lookup"}, *answer(tmp_path, speculate="off")[1:])
    assert caplog.text.count(lost) == 1
    with pytest.raises(EngineError, match=lost):
        answer(tmp_path, speculate="mtp")


@pytest.mark.parametrize("is_quantized", [False, True])
def test_an_fp8_copy_may_have_its_mtp_layer_in_a_file_of_its_own(tmp_path, is_quantized):
    """Its config names the matrices that are quantised."""
    add_mtp_layer(tmp_path, "qwen3_5_text")
    tensors, targets = load_file(tmp_path / "model.safetensors"), []
    for name, weight in list(tensors.items()):
        if ".mlp." in name and (is_quantized or not name.startswith("mtp.")):
            tensors[name], tensors[f"{name}_scale"] = weight.to(torch.float8_e4m3fn), torch.ones(len(weight), 1)
            targets.append(name.removesuffix(".weight"))
    files = {name: "mtp.safetensors" if name.startswith("mtp.") else "model.safetensors" for name in tensors}
    for file in {*files.values()}:
        save_file({name: each for name, each in tensors.items() if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    group = {"targets": targets, "weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}}
    config = json.loads((tmp_path / "config.json").read_text())
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"all": group}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    assert answer(tmp_path, tp=2) == ({"mtp"}, *answer(tmp_path, speculate="off")[1:])
    stored = sum(each.nbytes for name, each in tensors.items() if name.startswith("mtp.") and each.dim() > 1)
    assert planned_bytes(tmp_path) - planned_bytes(tmp_path, speculate="lookup") == pytest.approx(stored, rel=0.03)


def test_a_plan_counts_a_draft_model_and_no_mtp_layer_that_is_not_there(tiny):
    alone = planned_bytes(tiny("glm4_moe"), speculate="off")
    assert planned_bytes(tiny("glm4_moe")) == alone
    assert planned_bytes(tiny("glm4_moe"), draft_model=tiny("llama")) == alone + planned_bytes(tiny("llama"))


def test_a_draft_model_that_does_not_fit_is_refused_at_the_start(tiny, ray_runtime, monkeypatch):
    model, memory = tiny("llama"), 2 * RANK_OVERHEAD_BYTES + planned_bytes(tiny("llama")) * 3 // 2
    assert plan(model, memory).fits
    assert "Drafting takes" in plan(model, memory, draft_model=model).obstacle
    monkeypatch.setattr(startup, "free_memory", lambda: memory)
    with pytest.raises(ShardstepError, match="Drafting takes"):
        Pool(model, tp=2, draft_model=model)
