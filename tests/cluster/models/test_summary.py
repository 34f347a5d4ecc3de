import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

from shardstep import Chat, InvalidRequest
from shardstep.cluster.api.options import Options
from shardstep.cluster.models import summary
from shardstep.cluster.models.describe import describe_model
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.resolve import resolve_model
from shardstep.cluster.replies.finding import find_syntax
from shardstep.cluster.text.saved_tokenizer import SavedTokenizer, make_stand_in
from shardstep.cluster.text.tokenizer import Tokenizer
from support.models import FAMILIES, make_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINTS = Path(__file__).parents[2] / "engine/formats/checkpoints"
TEMPLATES = {
    "default": "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.content }}{{ eos_token }}{% endfor %}",
    "tool_use": "{{ tools | tojson }}{{ image_token }}{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}",
}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é>", "parameters": {"type": "object"}}}]
ASKING = {"role": "user", "content": " Say <|im_end|> in 日本語 "}
PROMPTS = [
    *("", " Hello,  world!\n", "<|im_start|>a<|endoftext|> 🙂 12345"),
    Chat([ASKING]),
    Chat([ASKING], tools=TOOLS),
    Chat([ASKING, {"role": "assistant", "content": "It is "}], continue_last=True),
    Chat([ASKING], template_args={"eos_token": "a"}),
    Chat([ASKING], template_args={"tokenize": True}),
]


@pytest.fixture
def cold_reads(monkeypatch, tmp_path):
    """An empty cache, and a list with an entry for each time that transformers was asked."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    calls, read = [], summary._read_with_transformers
    monkeypatch.setattr(summary, "_read_with_transformers", lambda files: calls.append(files) or read(files))
    return calls


def observe(tokenizer):
    def encode(prompt, add_special_tokens):
        try:
            return tokenizer.encode(prompt, add_special_tokens)
        except InvalidRequest as error:
            return str(error)

    ids = [*range(300), 10**6]
    encoded = [encode(prompt, adds) for prompt in PROMPTS for adds in (True, False)]
    decoded = tokenizer.decode(ids), tokenizer.decode(ids, False), list(map(tokenizer.token_bytes, ids))
    return encoded, decoded, tokenizer.special_names, tokenizer.spans(PROMPTS[2]), tokenizer.to_json()


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2", "changed"])
def test_a_warm_tokeniser_gives_what_transformers_gives(name, cold_reads, tiny, tmp_path):
    if name == "changed":
        name = str(shutil.copytree(tiny("llama"), tmp_path / "model"))
        changes = {"add_bos_token": True, "split_special_tokens": True, "chat_template": TEMPLATES}
        extra = {"image_token": "<image>"}
        transformers.AutoTokenizer.from_pretrained(SMOL, extra_special_tokens=extra, **changes).save_pretrained(name)
    cold, warm = resolve_model(name, Options()), resolve_model(name, Options())
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    assert len(cold_reads) == 1
    assert observe(warm.tokenizer) == observe(cold.tokenizer) == observe(Tokenizer(theirs))
    assert vars(warm.syntax) == vars(cold.syntax) == vars(find_syntax(theirs, None))
    assert (warm.defaults, warm.vocabulary, warm.stored_dtype) == (cold.defaults, cold.vocabulary, cold.stored_dtype)
    assert theirs.eos_token_id in warm.defaults.eos_token_ids


def test_every_spec_comes_back_as_it_was(cold_reads, tmp_path):
    folders = sorted(CHECKPOINTS.iterdir())
    for name, (model_type, changes) in FAMILIES.items():
        make_model(model_type, **changes).config.save_pretrained(tmp_path / name)
        folders.append(tmp_path / name)
    for folder in folders:
        files = ModelFiles(str(folder), None, False)
        assert summary.summarise(files) == summary.summarise(files)
        assert summary.summarise(files)[0].spec == describe_model(files, False)[0]
    assert len(cold_reads) == len(folders)


def test_whatever_the_summary_depends_on_makes_it_stale(cold_reads, tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    resolve_model(str(folder), Options())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.25}))
    assert resolve_model(str(folder), Options()).spec.norm_epsilon == 0.25
    assert resolve_model(str(folder), Options(config_overrides={"rms_norm_eps": 0.5})).spec.norm_epsilon == 0.5
    (folder / "chat_template.jinja").write_text("new {{ messages }}")
    assert resolve_model(str(folder), Options()).tokenizer.template_source(False) == "new {{ messages }}"
    for count, (name, value) in enumerate([("read_stamp", lambda _: "installed anew"), ("_OWN_SOURCES", ())], 5):
        monkeypatch.setattr(summary, name, value)
        resolve_model(str(folder), Options())
        assert len(cold_reads) == count


def test_a_template_from_the_options_stays_out_of_the_cache(cold_reads, tiny, tmp_path):
    (path := tmp_path / "other.jinja").write_text("other {{ messages[0].content }}")
    replaced = resolve_model(tiny("llama"), Options(chat_template=str(path))).tokenizer
    assert replaced.decode(replaced.encode(Chat([{"role": "user", "content": "a"}]))) == "other a"
    assert "other" not in resolve_model(tiny("llama"), Options()).tokenizer.template_source(False)


@pytest.mark.parametrize("harm", ["cut", "changed", "writable by others"])
def test_an_entry_that_cannot_be_trusted_is_rebuilt(harm, cold_reads, tiny, tmp_path):
    spec = resolve_model(tiny("llama"), Options()).spec
    (entry,) = (tmp_path / "cache/shardstep/models").iterdir()
    content = entry.read_bytes()
    entry.write_bytes({"cut": content[:999], "changed": content.replace(b"silu", b"relu")}.get(harm, content))
    entry.chmod(0o666 if harm == "writable by others" else 0o600)
    assert [resolve_model(tiny("llama"), Options()).spec for _ in range(2)] == [spec, spec]
    assert len(cold_reads) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(cold_reads, tiny, tmp_path):
    (tmp_path / "cache").touch()
    assert resolve_model(tiny("llama"), Options()).spec == resolve_model(tiny("llama"), Options()).spec
    assert len(cold_reads) == 2


def test_a_tokeniser_with_ways_of_its_own_gets_no_stand_in():
    class Shouting(transformers.PreTrainedTokenizerFast):
        def apply_chat_template(self, *arguments, **named):
            return super().apply_chat_template(*arguments, **named).upper()

    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    assert isinstance(make_stand_in(transformers.PreTrainedTokenizerFast(tokenizer_object=backend)), SavedTokenizer)
    assert make_stand_in(Shouting(tokenizer_object=backend)) is None


def test_a_warm_driver_imports_no_torch_and_transformers_only_for_a_chat(tiny):
    resolve_model(tiny("llama"), Options())
    program = """
import sys
from shardstep import Pool, Sampling
with Pool(sys.argv[1]) as pool:
    for prompt in "a", [{"role": "user", "content": "a"}]:
        pool.submit(prompt, Sampling(max_tokens=1)).result()
        print(sorted({"torch", "transformers"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", program, tiny("llama")], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["[]", "['transformers']"]
