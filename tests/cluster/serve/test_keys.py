"""Reading API keys: what people keep beside them never opens a server."""

import base64
import random

import pytest

from shardstep import Client, ShardstepError
from shardstep.cluster.serve.common.keys import Keys

REAL = [
    "9f2c4e6a8b0d1f3e5a7c9b1d",
    "c2hhcmRzdGVwLXRlc3Qta2V5LQ==",
    "sk-proj-Ab3_dE6-gH9jK2mN5pQ8",
    "123e4567-e89b-42d3-a456-426614174000",
    "correct-horse-battery-staple",
    "t7!Rq#2v$Lm9%Xw4&Zp",
]
NOT_KEYS = [
    *(("api_key", "heading"), ("PRODUCTION_API_KEYS", "heading"), ("OpenAIProductionApiKey", "heading")),
    *(("[production-servers]", "heading"), ("research_department:", "heading"), ("-" * 20, "heading")),
    *(("ANTHROPIC_API_KEY=", "heading"), ("your-api-key-here", "placeholder"), ("${TEAM_A_SECRET_1}", "placeholder")),
    *((f"OPENAI_API_KEY={REAL[2]}", "name with a value"), (f"alice:{REAL[0]}", "name with a value")),
    *((f"{REAL[0]};alice", "row of a table"), (f"export KEY={REAL[0]}", "no space"), (f'"{REAL[0]}"', "quote")),
    *(("changeme", "fewer than 16"), ("sk-abc", "fewer than 16")),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_come_from_a_file_and_the_environment(tmp_path, monkeypatch, encoding):
    (tmp_path / "keys").write_bytes("# Team A\r\n {} \r\n\r\n{}\r\n{}".format(*REAL).encode(encoding))
    monkeypatch.setenv("SHARDSTEP_API_KEYS", f"{REAL[3]}, {REAL[4]},")
    monkeypatch.setenv("SHARDSTEP_API_KEY", REAL[5])
    keys = Keys.load(tmp_path / "keys")
    assert len({keys.owner_of(f"bearer {key}") for key in REAL}) == len(REAL)


@pytest.mark.parametrize("encode", [base64.b16encode, base64.b32encode, base64.b64encode, base64.urlsafe_b64encode])
def test_random_keys_in_the_usual_encodings_are_all_taken(tmp_path, encode):
    secrets = [random.Random(seed).randbytes(16 + seed % 20) for seed in range(500)]
    (tmp_path / "keys").write_bytes(b"\n".join(map(encode, secrets)))
    assert len(Keys.load(tmp_path / "keys")) == 500


@pytest.mark.parametrize(("line", "cause"), [*NOT_KEYS, (f"alice,{REAL[0]}", "comma")])
def test_a_line_that_is_no_key_is_refused_by_its_number_and_never_quoted(tmp_path, line, cause):
    (tmp_path / "keys").write_text(f"# Keys\n{REAL[1]}\n\n{line}\n")
    with pytest.raises(ShardstepError, match=f"^Line 4 of .*{cause}") as caught:
        Keys.load(tmp_path / "keys")
    assert not any(secret in str(caught.value).replace(str(tmp_path), "") for secret in (line, *REAL))


@pytest.mark.parametrize("variable", ["SHARDSTEP_API_KEY", "SHARDSTEP_API_KEYS"])
def test_the_variables_are_held_to_the_same_rules(monkeypatch, variable):
    for line, cause in NOT_KEYS:
        monkeypatch.setenv(variable, line)
        with pytest.raises(ShardstepError, match=f"^Entry 1 of {variable} .*{cause}"):
            Keys.load(None)


def test_a_file_without_keys_is_refused(tmp_path):
    (tmp_path / "keys").write_text("# none\n")
    with pytest.raises(ShardstepError, match="has no API key"):
        Keys.load(tmp_path / "keys")


def test_a_client_may_send_a_short_key_since_the_server_judges_it():
    with Client("127.0.0.1:1", api_key="none") as client:
        assert client._metadata == (("authorization", "Bearer none"),)
