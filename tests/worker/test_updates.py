"""New weights in a running group, on ranks without Ray."""

import json
import shutil
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from shardstep.cluster.changes.store import WeightStore
from shardstep.engine.kernels.native.float_strips import FloatStrips
from shardstep.engine.kernels.native.kernels import NativeKernels
from shardstep.engine.system.lending import Loan, list_tensors
from shardstep.worker import shard
from shardstep.worker.backend import load_native_library
from shardstep.worker.changes import Become, CheckWeights
from support.gpu import HAS_GPU, record
from support.models import FAMILIES, byte_tokenizer, make_model, random_ids, save
from support.ranks import running_group
from support.updates import nudge

PROMPTS = [[each % 60 for each in random_ids(length, length)] for length in (3, 37)]
CHECKPOINTS = Path(__file__).parents[1] / "engine/formats/checkpoints"


class Updates:
    """Does to a group what the driver would."""

    def __init__(self, group, folder):
        self.group, self.store, self.state = group, WeightStore(folder), Become()

    def ask(self, command):
        def stop(answer):
            raise LookupError(answer)

        self.group.channel.send(command)
        with pytest.raises(LookupError) as answered:
            list(self.group.channel.reports(stop))
        return answered.value.args[0]

    def check(self, source):
        return self.ask(CheckWeights(1, self.store.add(source)))

    def update(self, source):
        answer = self.check(source)
        assert not answer.refusal
        self.become(answer.weights, self.state.is_asleep)
        self.store.keep_only(answer.weights.updated)

    def become(self, weights=None, is_asleep=False):
        self.state = Become(1, weights or self.state.weights, is_asleep)
        self.ask(self.state)


def bits(group):
    return [(outcome.tokens, outcome.logprobs) for outcome in group.generate(PROMPTS, 5)]


def fresh_bits(model, folder, **options):
    with running_group(save(model, folder), **options) as group:
        return bits(group)


def build(family):
    model_type, changes = FAMILIES[family]
    return make_model(model_type, **changes)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_state_dict_gives_the_bits_of_a_fresh_group(family, tiny, tmp_path):
    model = nudge(build(family), 1)
    with running_group(tiny(family), tp=2, page_size=4) as group:
        before, updates = bits(group), Updates(group, tmp_path)
        updates.update(model.state_dict())
        assert before != bits(group) == fresh_bits(model, tmp_path / "new", page_size=4)
        updates.update(tiny(family))
        assert bits(group) == before


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int4", "dtype": "bfloat16", "tp": 2},
        {"quantize": "int8", "tp": 3},
        {"attention": "sdpa", "overlap": True},
        {"tp": 2, "on_one_node": False, "exact": False},
    ],
    ids=str,
)
def test_some_tensors_then_sleep_then_more(options, tiny, tmp_path):
    model = build("gpt2")
    with running_group(tiny("gpt2"), **options) as group:
        updates, places = (
            Updates(group, tmp_path),
            [each.data_ptr() for each in list_tensors(group.ranks[0].shard.weights)],
        )
        for seed, part in enumerate(("c_attn.weight", "bias", "wte")):
            updates.update(
                (name, tensor) for name, tensor in nudge(model, seed, part).named_parameters() if part in name
            )
            updates.become(is_asleep=seed == 1)
        assert bits(group) == fresh_bits(model, tmp_path / "new", **options)
        assert places == [each.data_ptr() for each in list_tensors(group.ranks[0].shard.weights)]


@pytest.mark.slow
@pytest.mark.gpu
def test_graphs_outlast_an_update_and_are_captured_again_after_sleep(tiny, tmp_path, monkeypatch):
    """Without a GPU, storage is freed as on one, and a recorder stands in for the graphs."""
    monkeypatch.setattr(shard, "Loan", lambda tensors, frees_storage: Loan(tensors, frees_storage=True))
    options = {"dtype": "float32", "max_batch_tokens": 2, "max_batch_requests": 1, "cache_tokens": 32}
    model, how = nudge(build("mixtral"), 1), {"on_gpu": True} if HAS_GPU else {"capture": record}
    with running_group(save(model, tmp_path / "new"), attention="sdpa", **options) as group:
        expected = pytest.approx(group.generate(PROMPTS[:1], 2)[0].logprobs, abs=1e-4)
    with running_group(tiny("mixtral"), attention="triton", **options, **how) as group:
        (session,), updates = group.ranks, Updates(group, tmp_path)
        runner = weakref.ref(session.runner)
        updates.update(model.state_dict())
        assert session.runner is runner() and group.generate(PROMPTS[:1], 2)[0].logprobs == expected
        updates.become(is_asleep=True)
        assert not any(each.untyped_storage().nbytes() for each in list_tensors(session.shard.weights))
        updates.become()
        assert runner() is None and group.generate(PROMPTS[:1], 2)[0].logprobs == expected


def test_a_tied_table_may_come_under_either_name_but_not_as_two(tiny, tmp_path):
    model = build("gpt2")
    with running_group(tiny("gpt2")) as group:
        updates = Updates(group, tmp_path)
        updates.update(nudge(model, 1).state_dict())
        for seed, name in enumerate(("transformer.wte.weight", "lm_head.weight"), 2):
            updates.update({name: nudge(model, seed, "wte").lm_head.weight})
            assert bits(group) == fresh_bits(model, tmp_path / name)
        assert "one table" in updates.check(model.state_dict() | {"lm_head.weight": model.lm_head.weight + 1}).refusal


def test_experts_may_come_fused_and_one_by_one_in_turn(tiny, tmp_path):
    model = build("mixtral")
    with running_group(tiny("mixtral"), tp=2) as group:
        updates = Updates(group, tmp_path)
        updates.update(
            {name: each for name, each in nudge(model, 1, "down_proj").state_dict().items() if "down" in name}
        )
        assert bits(group) == fresh_bits(model, tmp_path / "fused")
        stored = load_file(save(nudge(model, 2, "down_proj"), tmp_path / "apart") + "/model.safetensors")
        updates.update({name: each for name, each in stored.items() if ".w2." in name})
        assert bits(group) == fresh_bits(model, tmp_path / "apart")
        name, stack = next((name, each) for name, each in model.state_dict().items() if "gate_up" in name)
        assert "has 4 experts" in updates.check({name: stack[:4]}).refusal


def test_a_quantised_checkpoint_takes_only_its_own_format(tmp_path):
    old, new = (shutil.copytree(CHECKPOINTS / "awq", tmp_path / name) for name in ("old", "new"))
    tensors = {
        name: each * 2 if name.endswith("scales") else each
        for name, each in load_file(old / "model.safetensors").items()
    }
    save_file(tensors, new / "model.safetensors")
    for folder in (old, new):
        byte_tokenizer().save_pretrained(folder)
    size = json.loads((old / "config.json").read_text())["hidden_size"]
    with running_group(str(old), tp=2) as group, running_group(str(new)) as fresh:
        before, updates = bits(group), Updates(group, tmp_path)
        assert "o_proj" in updates.check({"model.layers.0.self_attn.o_proj.weight": torch.ones(size, size)}).refusal
        updates.update(new)
        updates.update({"model.norm.weight": tensors["model.norm.weight"]})
        assert before != bits(group) == bits(fresh)


def test_an_mtp_layer_is_part_of_a_version_and_stays_when_a_trainer_lacks_it(tmp_path):
    model_type, sizes = FAMILIES["deepseek_v3"]
    longer = save(make_model(model_type, **sizes, num_hidden_layers=4), tmp_path / "longer")
    stored = load_file(f"{longer}/model.safetensors")
    layer = {name: each for name, each in stored.items() if ".layers.3." in name}
    layer |= {f"model.layers.3.{name}.weight": torch.ones(60) for name in ("enorm", "hnorm", "shared_head.norm")}
    layer["model.layers.3.eh_proj.weight"] = torch.randn(60, 120)
    model = build("deepseek_v3")
    path = save(model, tmp_path / "old") + "/model.safetensors"
    save_file(load_file(path) | layer, path)
    with running_group(str(tmp_path / "old"), speculate="mtp", tp=2) as group:
        updates, norm = Updates(group, tmp_path), group.ranks[1].shard.drafting_weights.final_norm.weight
        updates.update({"model.layers.3.shared_head.norm.weight": torch.full((60,), 2.0)})
        updates.become(is_asleep=True)
        updates.update(nudge(model, 1).state_dict())
        updates.become()
        assert norm.tolist() == [2] * 60 and "layers.3.eh_proj.weight" in updates.state.weights.original
        assert bits(group) == fresh_bits(model, tmp_path / "new")


def test_a_model_on_transformers_modules_is_updated_and_sleeps(tmp_path):
    model = make_model("gpt_neox", num_key_value_heads=None, hidden_size=48, num_attention_heads=6)
    with running_group(save(model, tmp_path / "old")) as group:
        before, updates = bits(group), Updates(group, tmp_path)
        assert "no tensor a.b" in updates.check({"a.b": torch.ones(1)}).refusal
        updates.update({name: each for name, each in nudge(model, 1, "mlp").state_dict().items() if "mlp" in name})
        updates.become(is_asleep=True)
        updates.become()
        assert before != bits(group) == fresh_bits(model, tmp_path / "new")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize(("widths", "depth"), [((1, 1), 1), ((300, 7, 213), 33), ((256, 256), 64), ((0, 0), 8)])
def test_overwriting_a_native_matrix_is_packing_it(dtype, is_gated, widths, depth):
    kernels = NativeKernels(load_native_library()[0], dtype)
    parts, bias = [torch.randn(depth, width).T for width in widths], torch.randn(sum(widths))
    matrix, expected = (kernels.pack(torch.cat(parts) + shift, bias + shift, is_gated) for shift in (1, 0))
    FloatStrips(kernels, 2).overwrite(matrix, parts, bias)
    assert all(torch.equal(matrix[name], expected[name]) for name in ("words", "bias"))


def test_a_request_that_reaches_a_sleeping_group_runs_when_it_wakes(tiny, tmp_path):
    with running_group(tiny("llama"), tp=2) as group:
        before, updates = bits(group), Updates(group, tmp_path)
        updates.become(is_asleep=True)
        outcomes = group.admit(PROMPTS[0], 5)
        updates.become(is_asleep=True)
        group.channel.send(Become())
        assert group.finish(outcomes)[0].logprobs == before[0][1]


@pytest.mark.parametrize("frees_storage", [False, True])
def test_lent_memory_leaves_the_process_and_comes_back(frees_storage):
    whole, partly_lent = torch.ones(32 << 20), torch.ones(8)
    halves, resident = whole.chunk(2), psutil.Process().memory_info().rss
    loan = Loan([*halves, partly_lent[:4]], frees_storage)
    assert resident - psutil.Process().memory_info().rss > 100 << 20
    loan.take_back()
    halves[1].fill_(2)
    assert whole[-1] == 2 and partly_lent.sum() == 8
