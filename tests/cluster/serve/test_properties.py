"""No request, by any route, stops the pool: each is refused with a cause, or answered. The examples are seeded."""

import json
import math
import os
from typing import get_args

import grpc
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from shardstep import InvalidRequest, Sampling
from shardstep.engine.core.sampling import PLAIN_DEFAULTS, SAMPLING_FIELDS
from shardstep.proto.v1 import generation_pb2 as pb
from shardstep.proto.v1.generation_pb2_grpc import GenerationStub
from support.pools import SCHEMA, greedy, is_empty, wait_until

EDGES = [0, 1, -1, 20, 255, 256, 262, 263, 2**31 - 1, 2**31, 2**63, 1e-40, 1e-6, 0.5, 1e6, 1e30]
EDGES += [math.inf, -math.inf, math.nan]
TEXT = st.text(st.characters(), max_size=12)
SCALARS = st.one_of(st.sampled_from(EDGES), st.none(), st.booleans(), st.integers(), st.floats(), TEXT)
ANYTHING = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3), max_leaves=5
)
IDS = st.lists(st.integers(0, 262), min_size=1, max_size=40)
MESSAGES = st.lists(st.fixed_dictionaries({"role": st.just("user") | TEXT, "content": TEXT}), min_size=1, max_size=3)
KEYWORDS = st.sampled_from(
    ["type", "enum", "const", "items", "properties", "anyOf", "$ref", "pattern", "minimum", "minItems"]
)
SCHEMA_PARTS = st.sampled_from(["string", "array", "object", "number", "#", "a*"]) | SCALARS
SCHEMAS = st.recursive(
    st.dictionaries(KEYWORDS, SCHEMA_PARTS, max_size=2),
    lambda inner: st.dictionaries(KEYWORDS, inner | st.lists(inner, max_size=2), max_size=2),
    max_leaves=4,
)


def declared_range(name):
    kind, limits = get_args(SAMPLING_FIELDS[name].type)[0], SAMPLING_FIELDS[name].metadata
    return st.booleans() if kind is bool else (st.integers if kind is int else st.floats)(limits["ge"], limits["le"])


SCALAR_FIELDS = [*PLAIN_DEFAULTS, "temperature", "seed", "ignore_eos", "logprobs", "prompt_logprobs", "timestamps"]
# Values that are allowed, and so reach the ranks, up to their limits.
ALLOWED = {name: declared_range(name) for name in SCALAR_FIELDS} | {
    "min_tokens": st.integers(0, 1),
    "n": st.integers(1, 4),
    "stop": st.lists(TEXT, max_size=2),
    "stop_token_ids": IDS | st.just(list(range(263))),
    "logit_bias": st.dictionaries(st.integers(0, 262), st.floats(max_value=1e30), max_size=3),
    "json_schema": (SCHEMAS | st.just(SCHEMA)).map(json.dumps),
    "regex": st.text("ab(|)*+?[]{1,9}\\.^$é", min_size=1, max_size=6),
}
HTTP_FIELDS = ["prompt", "messages", "model", "echo", "stream", "stream_options", "response_format", "top_logprobs"]
HTTP_FIELDS += ["max_completion_tokens", "best_of", "priority", "tools", "user"]


@st.composite
def samplings(draw, others=()):
    """Mostly allowed values, and at times one field with anything at all in it."""
    names = draw(st.lists(st.sampled_from(list(ALLOWED)), max_size=5))
    chosen = {"max_tokens": draw(st.integers(1, 5))} | {name: draw(ALLOWED[name]) for name in names}
    spoilt = draw(st.lists(st.sampled_from([*SAMPLING_FIELDS, *others]), max_size=1))
    return chosen | {name: draw(ANYTHING) for name in spoilt}


def seeded(test):
    """PROPERTY_SEED and PROPERTY_EXAMPLES search further."""
    count = int(os.environ.get("PROPERTY_EXAMPLES", 150))
    chosen = settings(max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    return seed(int(os.environ.get("PROPERTY_SEED", 0)))(chosen(test))


@pytest.fixture(autouse=True)
def the_pool_is_unharmed(pool):
    before, workers = pool.submit("a", greedy(8)).result().choices, pool.status().workers
    yield
    wait_until(lambda: is_empty(pool))
    assert pool.submit("a", greedy(8)).result().choices == before and pool.status().workers == workers


def is_its_own_fault(message):
    return "every token is banned" in message


@seeded
@given(
    st.one_of(TEXT, IDS, MESSAGES, ANYTHING),
    samplings(),
    st.dictionaries(st.sampled_from(["request_id", "priority", "timeout", "hold"]), SCALARS, max_size=1),
)
def test_python(frontend, prompt, sampling, options):
    try:
        result = frontend.submit(prompt, Sampling(**sampling), **options).result()
    except InvalidRequest:
        return
    frontend.release(result.request_id)
    assert result.error is None or result.error.code == "invalid_request" or is_its_own_fault(result.error.message)
    assert all(choice.finish_reason for choice in result.choices)


@seeded
@given(IDS, samplings(), st.lists(st.tuples(st.integers(0, 300), st.integers(0, 255)), max_size=2))
def test_grpc_with_damaged_bytes(server, ids, sampling, damage):
    request = pb.GenerateRequest(tokens={"ids": ids}, request_id="damaged")
    for name, value in sampling.items():
        try:
            request.sampling.MergeFrom(pb.Sampling(**{name: value}))
        except (TypeError, ValueError, AttributeError, OverflowError):
            continue  # The wire cannot hold it.
    data = bytearray(request.SerializeToString())
    for place, byte in damage:
        data[-place % len(data)] = byte
    with grpc.insecure_channel(server) as channel:
        call = channel.unary_stream("/shardstep.v1.Generation/Generate", None, pb.Chunk.FromString)(bytes(data))
        try:
            *_, last = call
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT or is_its_own_fault(error.details())
        else:
            GenerationStub(channel).Release(pb.ReleaseRequest(request_id=last.request_id))
            assert last.finish_reason and last.HasField("usage")


@seeded
@given(st.one_of(TEXT, IDS, st.lists(IDS, max_size=2), MESSAGES), samplings(HTTP_FIELDS), st.booleans(), st.booleans())
def test_http(http, prompt, sampling, streams, echoes):
    body = {"stream": streams} | {
        name: value for name, value in sampling.items() if name not in ("timestamps", "prompt_logprobs")
    }
    if prompt and isinstance(prompt[0], dict):
        scores = {"logprobs": True, "top_logprobs": body["logprobs"]} if "logprobs" in body else {}
        reply = http.post("/v1/chat/completions", content=json.dumps({"messages": prompt} | body | scores))
    else:
        reply = http.post("/v1/completions", content=json.dumps({"prompt": prompt, "echo": echoes} | body))
    parts = [reply.content]
    if reply.headers["content-type"].startswith("text/event-stream"):
        *parts, end = (event.removeprefix(b"data: ") for event in reply.content.split(b"\n\n")[:-1])
        assert end == b"[DONE]"
    last = [json.loads(part.decode(), parse_constant=pytest.fail) for part in parts][-1]
    if "error" in last:
        assert reply.status_code in (400, 404) or is_its_own_fault(last["error"]["message"])
    else:
        assert reply.status_code == 200 and last["choices"][-1]["finish_reason"] in ("stop", "length")
