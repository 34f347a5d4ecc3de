"""A folder is read as its writer meant, or refused by a start and by a plan alike."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardstep import ShardstepError
from shardstep.cluster.api.options import Options
from shardstep.cluster.plan import make_plan
from shardstep.engine.errors import EngineError
from support import models
from support.models import edit_json, random_ids, reference_greedy
from support.ranks import running_group

INDEX, NORM = "model.safetensors.index.json", "model.norm.weight"
PROMPT = random_ids(9, seed=1)


def answer(folder):
    with running_group(str(folder)) as group:
        return group.generate([PROMPT], 6)[0].tokens


def assert_refused(folder, cause):
    with pytest.raises((ShardstepError, EngineError), match=cause):
        answer(folder)
    with pytest.raises(ShardstepError, match=cause):
        make_plan(Options(model=str(folder)), None)


def place(folder, **files):
    index = json.loads((folder / INDEX).read_text())["weight_map"] if (folder / INDEX).exists() else {}
    edit_json(folder / INDEX, weight_map=index | files)


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_beside_the_base_weights_is_refused(folder, weights):
    edit_json(folder / "adapter_config.json", peft_type="LORA")
    (folder / weights).write_bytes(b"x")
    assert_refused(folder, "PEFT adapter.*merge_and_unload")


def test_an_adapter_inside_the_checkpoint_is_refused(folder):
    extra = {"model.layers.0.self_attn.q_proj.lora_A.default.weight": torch.ones(2, 60)}
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors")
    assert_refused(folder, "PEFT adapter")


def test_a_single_file_beside_a_stale_index_loads(folder, sharded, tiny):
    shutil.copy(sharded / INDEX, folder)
    shutil.copy(sharded / "model-00001-of-00003.safetensors", folder)
    assert answer(folder) == reference_greedy(tiny("llama"), PROMPT, 6)


def test_new_shards_beside_an_old_single_file_are_refused(folder):
    models.make_model("llama").save_pretrained(folder, max_shard_size="200KB")
    assert_refused(folder, "two checkpoints")


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
@pytest.mark.parametrize("file", ["a.safetensors", "z.safetensors", "later/model.safetensors"])
def test_the_index_decides_which_copy_of_a_tensor_counts(tmp_path, model_type, file):
    whole = models.save(models.make_model(model_type), tmp_path / "whole")
    folder = shutil.copytree(whole, tmp_path / "patched")
    tensors = load_file(f"{whole}/model.safetensors")
    (folder / file).parent.mkdir(exist_ok=True)
    save_file({NORM: tensors[NORM]}, folder / file)
    save_file(tensors | {NORM: -tensors[NORM]}, folder / "model.safetensors")
    place(folder, **dict.fromkeys(tensors, "model.safetensors") | {NORM: file})
    assert answer(folder) == reference_greedy(whole, PROMPT, 6)


def test_the_weights_file_that_the_config_names_is_the_one_that_loads(folder, tiny):
    (folder / "model.safetensors").rename(folder / "final.safetensors")
    (folder / "model.safetensors").write_bytes(b"stale")
    edit_json(folder / "config.json", transformers_weights="final.safetensors")
    assert answer(folder) == reference_greedy(tiny("llama"), PROMPT, 6)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("model-00001-of-00003.safetensors", "index places norm.weight in model-00001-of-00003.safetensors"),
        ("gone.safetensors", "has no gone.safetensors, which its index lists"),
        ("../other/model.safetensors", "not a file inside the model's folder"),
        (7, "has no weight_map"),
    ],
)
def test_an_index_that_is_wrong_is_named(sharded, tmp_path, file, cause):
    folder = shutil.copytree(sharded, tmp_path / "model")
    place(folder, **{NORM: file})
    assert_refused(folder, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 4}, "no tensor layers.3"),
        ({"vocab_size": 300}, "has shape"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "it is an encoder"),
        ({"model_type": "xlm-roberta", "architectures": None}, "it is an encoder"),
        ({"model_type": "gpt_neox_japanese"}, "attention registry"),
    ],
)
def test_a_config_that_cannot_run_is_refused(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, cause)


def test_weights_in_another_format_are_named(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, r"Only safetensors.*pytorch_model\.bin")
