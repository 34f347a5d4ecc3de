"""What the driver makes of a model's files. None of this needs a rank."""

import json
import shutil

import numpy
import pytest

from shardstep import Pool, Sampling, ShardstepError
from shardstep.cluster.admission.admitter import Admitter
from shardstep.cluster.admission.grammar_compiler import GrammarCompiler
from shardstep.cluster.admission.reply_planner import ReplyPlanner
from shardstep.cluster.api.checks import check_request
from shardstep.cluster.api.options import Options
from shardstep.cluster.models.resolve import resolve_model
from shardstep.cluster.startup import check_options
from shardstep.engine.sampling.grammars import Grammars
from support import models
from support.models import EOS, edit_json, rope
from support.ranks import running_group


@pytest.fixture
def changed(tiny, tmp_path):
    def change(family="llama", file="config.json", **changes):
        shutil.copytree(tiny(family), tmp_path, dirs_exist_ok=True)
        (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | changes))
        return str(tmp_path)

    return change


def assert_refused(folder, cause, **options):
    with pytest.raises(ShardstepError, match=cause) as caught:
        model = resolve_model(folder, Options(**options))
        check_options(model, Options(**options))
        model.files.fetch_weights()
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantization_config"),
        ({"is_causal": False}, {}, "is_causal"),
        ({"model_type": ["x"]}, {}, "model type"),
        ({"hidden_act": "mish"}, {}, "activation mish"),
        (rope("spiral"), {}, "rope_type=spiral"),
        (rope("default", partial_rotary_factor=0.5), {}, "partial_rotary_factor"),
        ({"model_type": "nonesuch"}, {}, "model type nonesuch"),
        ({"model_type": "t5"}, {}, "is_encoder_decoder"),
        ({"model_type": "vit"}, {}, "not a causal language model"),
        ({"model_type": "llama4_text"}, {}, "attention_chunk_size, attn_temperature_tuning"),
        ({"model_type": "minimax"}, {}, "linear_attention layers"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {}, "does not generate text"),
        ({"model_type": "mixtral", "num_local_experts": 1}, {}, "num_experts_per_tok"),
        ({"hidden_size": "wide"}, {}, "hidden_size"),
        ({"model_type": "olmo2"}, {"tp": 2}, "only tp=1"),
        ({}, {"tp": 7}, "from 1 to 6"),
        ({}, {"max_context": 300}, "more than the model's 256"),
        ({}, {"revision": "main"}, "is a folder"),
        ({}, {"logits_processors": ["no.such:thing"]}, "Cannot import the logits processor no.such:thing"),
    ],
)
def test_what_cannot_run_is_refused_by_name_in_one_line(changed, changes, options, cause):
    assert_refused(changed(**changes), cause, **options)


@pytest.mark.slow
def test_so_is_a_model_that_does_not_fit_in_memory(changed, ray_runtime):
    with pytest.raises(ShardstepError, match=r"^The model does not fit in memory: it needs [\d,.]+ GiB .* is free.*$"):
        Pool(changed(intermediate_size=10**11))


def test_longrope_has_its_whole_context_unless_it_runs_on_transformers_modules(tiny, tmp_path):
    assert resolve_model(tiny("phi3_longrope"), Options()).max_context == 256
    rope = models.rope("longrope", short_factor=[1.5] * 5, long_factor=[4.0] * 5, **models.SHORT)
    other = models.save(models.make_model("olmo2", **rope), tmp_path)
    assert resolve_model(other, Options()).max_context == 64
    assert_refused(other, "64 before longrope changes", max_context=65)


def test_a_mistral_config_with_layer_types_has_windows_in_some_layers(changed):
    assert resolve_model(changed("ministral", model_type="mistral"), Options()).spec.windows == (8, None, 8)


@pytest.mark.parametrize("name", ["/no/such/folder", "~nobody-at-all/model", "x" * 300], ids=["path", "home", "long"])
def test_a_name_that_is_neither_folder_nor_repository_is_refused(name):
    assert_refused(name, "neither a folder nor a valid name")


def command_for(folder, prompt="abc", **fields):
    model = resolve_model(folder, Options())
    planner = ReplyPlanner(model.syntax, model.tokenizer, compiler := GrammarCompiler(None))
    admission = Admitter(model.tokenizer, model.defaults, model.spec.vocab_size, 256, 256, (), compiler, planner)
    return admission.resolve(check_request(prompt, Sampling(**fields), None, 0, None, None))[1]


def test_without_stated_defaults_a_request_samples_plainly_up_to_the_context(tiny):
    command = command_for(tiny("llama"))
    rule = command.rule
    assert (rule.temperature, rule.top_k, rule.top_p, rule.min_p) == (1.0, 0, 1.0, 0.0)
    assert (command.max_length, list(rule.stop_token_ids)) == (256, [EOS])


def test_unset_fields_take_what_the_generation_config_states(changed):
    stated = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1, "max_new_tokens": 7}
    folder = changed(file="generation_config.json", do_sample=True, eos_token_id=[EOS, 5], **stated)
    command = command_for(folder, top_k=0, stop_token_ids=[9])
    rule = command.rule
    assert (rule.temperature, rule.top_k, rule.top_p, rule.repetition_penalty) == (0.6, 0, 0.9, 1.1)
    assert command.max_length == 3 + 7
    assert list(command.rule.stop_token_ids) == [5, 9, EOS]
    assert list(command_for(folder, ignore_eos=True, stop_token_ids=[9]).rule.stop_token_ids) == [9]
    assert command_for(folder, do_sample=False).rule.temperature == 0


def test_a_callers_temperature_counts_even_if_the_model_does_not_sample(changed):
    folder = changed(file="generation_config.json", do_sample=False)
    given = [{}, {"temperature": 0.7}, {"do_sample": True}]
    assert [command_for(folder, **fields).rule.temperature for fields in given] == [0, 0.7, 1]


def test_a_model_may_switch_its_filters_off_in_other_engines_ways(changed):
    rule = command_for(changed(file="generation_config.json", top_k=-1, top_p=0.0)).rule
    assert (rule.top_k, rule.top_p) == (0, 1.0)


def test_numbers_from_arrays_and_data_frames_are_taken_for_what_they_are(tiny):
    fields = {"max_tokens": 4.0, "temperature": numpy.float32(0.5), "ignore_eos": numpy.True_, "stop_token_ids": {7}}
    command = command_for(tiny("llama"), **fields)
    assert (command.max_length, command.rule.temperature, list(command.rule.stop_token_ids)) == (7, 0.5, [7])


def test_a_stated_default_that_we_lack_is_warned_of_by_name(changed, caplog):
    resolve_model(changed(file="generation_config.json", no_repeat_ngram_size=3), Options())
    assert "no_repeat_ngram_size" in caplog.text


def test_a_model_without_a_tokeniser_takes_only_ids(changed, tmp_path):
    folder = changed()
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    assert list(command_for(folder, [1, 2]).token_ids) == [1, 2]
    with pytest.raises(ShardstepError, match="no tokeniser"):
        command_for(folder)


@pytest.mark.parametrize(
    ("family", "scaling", "context"),
    [
        ("qwen3", {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}, 1024),
        ("qwen3", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 200}, 800),
        ("qwen3", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ("qwen3", {"rope_type": "yarn", "factor": 2}, 512),
        ("llama", {"type": "linear", "factor": 4.0}, 1024),
        ("llama", {"type": "dynamic", "factor": 4.0}, 256),
        ("gemma3_text", {"rope_type": "linear", "factor": 8.0}, 256),
    ],
)
def test_rotary_scaling_stretches_a_context_that_does_not_yet_include_it(changed, family, scaling, context):
    assert resolve_model(changed(family, rope_scaling=scaling), Options()).max_context == context


@pytest.mark.parametrize(
    ("family", "stated", "max_context", "is_logged"),
    [
        ("llama", {}, None, True),
        ("llama", {}, 256, False),
        ("llama", {"original_max_position_embeddings": 128}, None, False),
        ("gemma3_text", {}, None, False),
    ],
)
def test_an_ambiguous_linear_stretch_is_logged(changed, caplog, family, stated, max_context, is_logged):
    folder = changed(family, rope_scaling={"type": "linear", "factor": 4.0, **stated})
    resolve_model(folder, Options(max_context=max_context))
    assert ("from 256 to 1,024 tokens" in caplog.text and "set max_context=256" in caplog.text) == is_logged


def test_an_eos_id_that_the_tokeniser_lacks_ends_answers_and_leaves_grammars_working(folder):
    edit_json(folder / "config.json", vocab_size=400, eos_token_id=399)
    model = resolve_model(str(folder), Options())
    assert 399 in model.defaults.eos_token_ids
    assert not Grammars(model.vocabulary).compile('start: "a"').is_error()


@pytest.mark.parametrize("model_type", ["qwen2", "olmo2"])
def test_yarn_added_as_model_cards_say_keeps_the_models_theta_and_runs_past_the_old_context(tmp_path, model_type):
    yarn = {"factor": 4.0, "original_max_position_embeddings": 256}
    whole = models.save(models.make_model(model_type, **rope("yarn", **yarn)), tmp_path / "whole")
    edited = models.save(models.make_model(model_type, **rope("default")), tmp_path / "edited")
    edit_json(tmp_path / "edited" / "config.json", rope_scaling={"type": "yarn", **yarn})
    prompt = models.random_ids(700, seed=1)
    with running_group(edited) as group:
        assert group.generate([prompt], 6)[0].tokens == models.reference_greedy(whole, prompt, 6)


@pytest.mark.parametrize(
    ("edits", "ids"),
    [
        ({"config.json": 5, "generation_config.json": 5}, (5, EOS)),
        ({"config.json": [7, 9999], "generation_config.json": [5, 6]}, (5, 6, 7, EOS)),
        ({"config.json": 7, "generation_config.json": None}, (7, EOS)),
        ({"config.json": None, "generation_config.json": 5}, (5, EOS)),  # Not Llama's default of 2.
        ({"config.json": -1, "generation_config.json": []}, (EOS,)),
    ],
)
def test_every_end_id_that_the_files_state_counts(folder, edits, ids):
    for name, value in edits.items():
        edit_json(folder / name, eos_token_id=value)
    assert resolve_model(str(folder), Options()).defaults.eos_token_ids == ids
    assert list(command_for(str(folder)).rule.stop_token_ids) == sorted(ids)


def test_both_of_a_tokenisers_files_may_state_an_end_token(folder):
    edit_json(folder / "special_tokens_map.json", eos_token={"content": "!"})
    edit_json(folder / "tokenizer_config.json", eos_token="#")
    assert set(resolve_model(str(folder), Options()).defaults.eos_token_ids) == {0, 2, EOS}


def test_a_multimodal_config_states_end_ids_at_both_levels(folder):
    text = models.SIZES | models.GEMMA | {"eos_token_id": 5}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "eos_token_id": [6], "text_config": text}))
    assert resolve_model(str(folder), Options()).defaults.eos_token_ids == (EOS, 6, 5)


def test_a_dtype_that_only_the_text_config_states_is_taken(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": {"dtype": "bfloat16"}}))
    assert resolve_model(str(tmp_path), Options()).stored_dtype == "bfloat16"


def test_a_draft_model_with_another_tokeniser_is_refused():
    with pytest.raises(ShardstepError, match="gpt2 has another tokeniser than the model: its token"):
        resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct", Options(draft_model="openai-community/gpt2"))
