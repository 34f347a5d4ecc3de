"""`json_schema` and `regex`. A random model knows no JSON, so what comes out is the grammar's doing."""

import json
import re

import jsonschema
import pytest

from shardstep import InvalidRequest, Sampling
from shardstep.cluster.admission import grammar_compiler
from shardstep.cluster.admission.schemas.scalars import FORMATS
from support.pools import SCHEMA, greedy


def test_sampled_json_fits_its_schema_and_is_compact(frontend):
    result = frontend.submit("a", Sampling(json_schema=SCHEMA, n=8, seed=1, ignore_eos=True)).result()
    for choice in result.choices:
        jsonschema.validate(value := json.loads(choice.text), SCHEMA)
        assert (choice.text, choice.finish_reason) == (json.dumps(value, separators=(",", ":")), "stop")
    assert len({choice.text for choice in result.choices}) > 4


def test_a_schema_cannot_ask_for_whitespace(pool):
    schema = {"type": "array", "maxItems": 0, "x-guidance": {"whitespace_flexible": True}}
    keen = Sampling(json_schema=schema, logit_bias=dict.fromkeys(pool._driver.tokenize(" \n"), 100))
    assert pool.submit("a", keen).result().choices[0].text == "[]"


def test_a_regex_holds_across_the_bytes_of_a_character_and_leaves_neighbours_alone(frontend):
    regex, alone = "(日本|né){2}-[0-9]{3}", frontend.submit("a", greedy(20)).result()
    held, beside = frontend.generate(["a"] * 2, [Sampling(regex=regex, n=4), greedy(20)])
    assert all(re.fullmatch(regex, choice.text) for choice in held.choices) and beside.choices == alone.choices


def test_fixed_text_may_spell_a_special_token(pool):
    results = pool.generate(["a"] * 2, [Sampling(regex="<eos>x"), Sampling(json_schema={"const": "<eos>"})])
    assert [result.choices[0].text for result in results] == ["<eos>x", '"<eos>"']


def test_a_known_format_is_enforced_and_another_only_annotates(pool):
    fields = {"format": {"type": "string", "format": "path", "maxLength": 0}, "default": {"const": {"format": "x"}}}
    fields |= {name: {"type": "string", "format": name} for name in FORMATS}
    schema = {"type": "object", "properties": {"date": fields.pop("date"), **fields}, "required": ["date", *fields]}
    expected = r'\{"date":"\d{4}-\d\d-\d\d","format":"","default":\{"format":"x"\}'
    assert re.match(expected, pool.submit("a", Sampling(json_schema=schema, max_tokens=60)).result().choices[0].text)


def test_output_that_runs_out_of_tokens_ends_with_length(pool):
    (choice,) = pool.submit("a", Sampling(regex="x{9}", max_tokens=3)).result().choices
    assert (choice.text, choice.finish_reason) == ("xxx", "length")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no text can match it"),
        ({"json_schema": {"enum": [[2**53 + 1]]}}, "would be rounded"),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": {"type": "thing"}}, "thing"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "nsatisfiable"),
        ({"json_schema": {"description": "a" * 70_000}}, "65,536 characters"),
        ({"json_schema": '{"items":' * 70 + "{}" + "}" * 70}, "64 levels"),
        ({"json_schema": {}, "regex": "a"}, "not both"),
        ({"regex": "a", "min_tokens": 5}, "min_tokens"),
    ],
)
def test_a_bad_grammar_is_refused_before_any_rank_sees_it(pool, fields, cause):
    with pytest.raises(InvalidRequest, match=cause):
        pool.submit("a", Sampling(**fields))


def test_a_costly_grammar_is_refused(pool, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "_MAX_CPU_SECONDS", 0)
    with pytest.raises(InvalidRequest, match="too costly"):
        pool.submit("a", Sampling(regex="never seen before"))


def test_a_bias_that_bans_all_that_the_grammar_allows_fails_only_that_request(pool):
    banning = Sampling(regex="x", logit_bias={pool._driver.tokenize("x")[0]: -float("inf")})
    banned, other = pool.generate(["a"] * 2, [banning, greedy(3)])
    assert "banned" in banned.error.message and other.error is None
