"""The options that replace parts of a model: `config_overrides`, `chat_template` and `served_names`."""

import shutil

import click
import pytest

from shardstep import ShardstepError
from shardstep.cluster.api.checks import check_prompt
from shardstep.cluster.api.options import Options, resolve_options
from shardstep.cluster.cli.flags import pool_flags, read_options
from shardstep.cluster.models.describe import describe_model
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.resolve import resolve_model
from shardstep.engine.spec.overrides import merge_overrides
from support import models
from support.ranks import running_group

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def theta_of(model):
    spec, config = describe_model(model.files, False)
    assert spec == model.spec
    return config.rope_parameters["rope_theta"]


@pytest.mark.parametrize(
    "overrides", [{"rope_scaling": YARN}, {"rms_norm_eps": 0.5, "eos_token_id": 7}, {"max_position_embeddings": 99}]
)
def test_overrides_give_the_model_that_editing_the_config_would(tiny, tmp_path, overrides):
    shutil.copytree(tiny("qwen3"), tmp_path, dirs_exist_ok=True)
    models.edit_json(tmp_path / "config.json", **overrides)
    edited, plain = resolve_model(str(tmp_path), Options()), resolve_model(tiny("qwen3"), Options())
    found = resolve_model(tiny("qwen3"), Options(config_overrides=overrides))
    assert (found.spec, found.defaults) == (edited.spec, edited.defaults) != (plain.spec, plain.defaults)


def test_a_scaling_keeps_the_models_rope_theta_and_is_not_edited(tiny, tmp_path):
    shutil.copytree(tiny("qwen3"), tmp_path, dirs_exist_ok=True)
    models.edit_json(tmp_path / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    scaling = {"rope_type": "linear", "factor": 2.0}
    found = resolve_model(str(tmp_path), Options(config_overrides={"rope_scaling": scaling}))
    assert theta_of(found) == 1e6
    assert list(scaling) == ["rope_type", "factor"]


@pytest.mark.parametrize("beside", [{}, {"rope_scaling": YARN}])
def test_a_rope_theta_replaces_the_one_in_rope_parameters(tiny, beside):
    found = resolve_model(tiny("qwen3"), Options(config_overrides={"rope_theta": 123.0, **beside}))
    assert theta_of(found) == 123


@pytest.mark.parametrize(
    ("overrides", "meant"),
    [({"rope_scalling": YARN}, "rope_scaling"), ({"rope_scaling": YARN | {"beta_fats": 16}}, "beta_fast")],
)
def test_a_key_that_nothing_reads_is_refused(tiny, overrides, meant):
    with pytest.raises(ShardstepError, match=f"no setting of this model. Did you mean {meant}"):
        resolve_model(tiny("qwen3"), Options(config_overrides=overrides))


def test_objects_merge_key_by_key_but_one_scaling_replaces_another():
    stored = {"text_config": {"a": 1, "rope_scaling": {"rope_type": "llama3", "factor": 8}}, "b": 2}
    linear = {"type": "linear", "factor": 2}
    for name in ("rope_scaling", "rope_parameters"):
        assert merge_overrides(stored, {"text_config": {name: linear}}) == {
            "text_config": {"a": 1, name: linear},
            "b": 2,
        }


def test_the_decoders_settings_go_into_its_own_part_of_the_config():
    merged = merge_overrides({"text_config": {"a": 1, "b": 1}, "b": 1}, {"a": 2, "b": 2, "c": 2, "rope_scaling": YARN})
    assert merged == {"text_config": {"a": 2, "b": 2, "rope_scaling": YARN}, "b": 2, "c": 2}


def test_overrides_reach_a_rank_that_reads_the_config_itself(tmp_path):
    folder, prompt = models.save(models.make_model("granite"), tmp_path), models.random_ids(9, seed=1)
    with running_group(folder, dtype="float32", config_overrides={"logits_scaling": 8.0}) as group:
        (outcome,) = group.generate([prompt], 1)
    models.edit_json(tmp_path / "config.json", logits_scaling=8.0)
    expected = models.reference_logits(folder, prompt)[-1].log_softmax(0).max().item()
    assert outcome.logprobs == pytest.approx([expected], abs=1e-4)


def test_overrides_and_names_come_from_flags_variables_and_files(tmp_path, monkeypatch):
    command = click.command()(pool_flags(lambda **flags: read_options(flags)))
    (tmp_path / "pool.yml").write_text("config-overrides: {a: {b: 1e6, c: true}}\nserved-names: [x, y]")
    (tmp_path / "pool.toml").write_text('config_overrides = {a = {b = 1e6, c = true}}\nserved_names = ["x", "y"]')
    text = '{"a": {"b": 1e6, "c": true}}'
    arguments = [["--config-overrides", text, "--served-name", "x", "--served-name", "y"]]
    arguments += [["--config", str(tmp_path / name)] for name in ("pool.yml", "pool.toml")]
    found = [command.main(each, standalone_mode=False) for each in arguments]
    monkeypatch.setenv("SHARDSTEP_CONFIG_OVERRIDES", text)
    monkeypatch.setenv("SHARDSTEP_SERVED_NAMES", "x, y")
    for options in (*found, command.main([], standalone_mode=False)):
        assert (options.config_overrides, options.served_names) == ({"a": {"b": 1e6, "c": True}}, ("x", "y"))


@pytest.mark.parametrize(("given", "cause"), [("{", "not JSON"), ([1], "Invalid"), ({"auto_map": {}}, "cannot set")])
def test_wrong_overrides_are_refused(given, cause):
    with pytest.raises(ShardstepError, match=cause):
        resolve_options({"config_overrides": given})


def test_a_folder_is_served_under_its_last_part(tiny, tmp_path, monkeypatch):
    (tmp_path / "current").symlink_to(tiny("llama"))
    monkeypatch.chdir(tmp_path)
    assert ModelFiles("./current/", None, False).short_name == "current"


def test_a_chat_template_file_replaces_the_models_own(tiny, tmp_path):
    (path := tmp_path / "own.jinja").write_text("Q: {{ messages[0].content }}")
    tokenizer = resolve_model(tiny("llama"), resolve_options({"chat_template": path})).tokenizer
    assert tokenizer.decode(tokenizer.encode(check_prompt([{"role": "user", "content": "hi"}]))) == "Q: hi"
    for text, cause in (("a\n{% for m in messages %}", "Line 2 of the chat template"), ("hello", "variable messages")):
        path.write_text(text)
        with pytest.raises(ShardstepError, match=cause):
            resolve_model(tiny("llama"), Options(chat_template=str(path)))
