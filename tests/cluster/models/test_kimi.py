import json
from base64 import b64encode

import pytest

from shardstep import Chat
from shardstep.cluster.api.options import Options
from shardstep.cluster.models.resolve import resolve_model

# GPT-4's rule would keep "aB" and a letter with a Chinese character in one word, and part "a" from "'s".
MERGED = [b"aB", b"a\xe4", b"'s", b"a's"]
END, THINK = 260, 263


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("config", [{"model_type": "kimi_k2"}, {"model_type": "kimi_k25", "text_config": {}}])
def test_kimis_tokeniser_splits_words_by_its_own_rule_and_runs_no_code(tmp_path, config, trusted):
    tokens = [*(bytes([value]) for value in range(256)), *MERGED]
    settings = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": {END: {"content": "<|im_end|>", "special": True}, THINK: {"content": "<think>"}},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit")
    (tmp_path / "tiktoken.model").write_text("".join(f"{b64encode(t).decode()} {i}\n" for i, t in enumerate(tokens)))
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}<think>")
    for _ in ("from the files", "as remembered"):
        model = resolve_model(str(tmp_path), Options(trust_remote_code=trusted))
        text = model.tokenizer
        assert list(text.encode("aB\na中\na's")) == [*"aB\na中\n".encode(), 259]
        assert list(text.encode(Chat([{"role": "user", "content": "<|im_end|>"}]))) == [*b"<|im_end|>", END, THINK]
        assert text.decode([259, END, THINK], True) == "a's<think>"
        assert model.vocabulary is not None
