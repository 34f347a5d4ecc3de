"""The service as another client sees it. What `Client` shares with `Pool` is tested with the API."""

import json
import signal
import socket
import subprocess
import sys
from dataclasses import fields

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from shardstep import Client, InvalidRequest, Sampling, ShardstepError, Unavailable
from shardstep.cluster.api.errors import ContextExceeded
from shardstep.cluster.serve.common.listen_config import ListenConfig
from shardstep.proto.v1 import generation_pb2 as pb
from shardstep.proto.v1.generation_pb2_grpc import GenerationStub
from support.models import byte_tokenizer
from support.pools import SLOW, greedy, is_empty, program, serving, wait_until

SLOW_REQUEST = pb.GenerateRequest(
    text="a", sampling={"ignore_eos": True, "processor_args": {"slow": '{"seconds": 0.05}'}}
)


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server) as opened:
        yield opened


def test_health_and_reflection_answer(channel):
    for service in ("", "shardstep.v1.Generation"):
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == reply.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"shardstep.v1.Generation", "grpc.health.v1.Health"} <= set(database.get_services())
    (service,) = database.FindFileContainingSymbol("shardstep.v1.Generation").service
    assert [method.name for method in service.method] == [
        *("Generate", "Cancel", "Release", "Tokenize", "GetStatus", "UpdateWeights", "Pause", "Resume", "Sleep"),
        *("Wake", "ResetPrefixCache", "LoadAdapter", "UnloadAdapter"),
    ]


def test_grpcurl_calls_it_by_reflection(server, pool):
    request = {"text": "a", "sampling": {"max_tokens": 1, "temperature": 0}}
    command = [program("grpcurl"), "-plaintext", "-d", json.dumps(request), server, "shardstep.v1.Generation/Generate"]
    chunk = json.loads(subprocess.check_output(command))
    assert chunk["token_ids"] == pool.submit("a", greedy(1)).result().choices[0].token_ids
    assert chunk["usage"] == {"prompt_tokens": 1, "completion_tokens": 1}


def test_tokens_gather_for_the_chunk_interval_but_the_first_and_last_chunks_do_not_wait(channel, pool):
    request = pb.GenerateRequest(text="a", sampling=SLOW_REQUEST.sampling, chunk_interval=3600)
    request.sampling.max_tokens, request.sampling.temperature = 20, 0
    first, last = GenerationStub(channel).Generate(request, timeout=60)
    assert [*first.token_ids, *last.token_ids] == pool.submit("a", greedy(20)).result().choices[0].token_ids
    request.chunk_interval = 0.2
    assert 2 < len(list(GenerationStub(channel).Generate(request, timeout=60))) < 20


@pytest.mark.parametrize("interval", [-1, float("nan"), float("inf")])
def test_a_bad_chunk_interval_is_refused(channel, interval):
    with pytest.raises(grpc.RpcError, match="chunk_interval must be a number from 0 to 3600"):
        next(GenerationStub(channel).Generate(pb.GenerateRequest(text="a", chunk_interval=interval)))


def test_every_sampling_field_is_in_the_proto():
    assert set(pb.Sampling.DESCRIPTOR.fields_by_name) == {field.name for field in fields(Sampling)}


def test_tokenize_gives_the_ids_of_the_templated_chat(channel):
    reply = GenerationStub(channel).Tokenize(pb.TokenizeRequest(chat={"messages": [{"role": "user", "content": "hi"}]}))
    assert reply.ids == byte_tokenizer().encode("<user>hi<assistant>")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "no prompt"),
        ({"chat": {}}, "empty"),
        ({"tokens": {"ids": [-1]}}, "-1"),
        ({"text": "a", "sampling": {"temperature": float("nan")}}, "temperature"),
        ({"text": "a", "sampling": {"processor_args": {"slow": "{"}}}, "not JSON"),
        ({"text": "a", "timeout": -1}, "timeout"),
    ],
)
def test_a_bad_request_is_an_invalid_argument(channel, fields, cause):
    with pytest.raises(grpc.RpcError) as caught:
        list(GenerationStub(channel).Generate(pb.GenerateRequest(**fields)))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT and cause in caught.value.details()


def test_a_refusal_has_the_same_kind_and_field_by_every_route(frontend):
    with pytest.raises(ContextExceeded) as too_long:
        frontend.submit("a" * 300)
    with pytest.raises(InvalidRequest) as unknown:
        frontend.submit("a", Sampling(stop_token_ids=[999]))
    assert (too_long.value.param, unknown.value.param) == ("prompt", "stop_token_ids")
    assert type(unknown.value) is InvalidRequest


@pytest.mark.parametrize("how", ["cancel", "deadline", "disconnect"])
def test_the_work_of_a_client_that_has_gone_stops(channel, pool, how):
    call = GenerationStub(channel).Generate(SLOW_REQUEST, timeout=2 if how == "deadline" else None)
    next(call)
    assert pool.status().running == 1
    {"cancel": call.cancel, "deadline": lambda: None, "disconnect": channel.close}[how]()
    wait_until(lambda: is_empty(pool), seconds=6)


@pytest.mark.slow
def test_the_work_of_a_client_that_freezes_stops(server, pool):
    request = {"text": "a", "sampling": {"ignore_eos": True, "processor_args": {"slow": '{"seconds": 0.5}'}}}
    command = [program("grpcurl"), "-plaintext", "-d", json.dumps(request), server, "shardstep.v1.Generation/Generate"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
        try:
            client.stdout.readline()
            client.send_signal(signal.SIGSTOP)
            assert pool.status().running == 1
            wait_until(lambda: is_empty(pool), seconds=30)
        finally:
            client.kill()


def test_closing_a_client_ends_only_its_own_requests(server, pool):
    with Client(server) as staying:
        leaving = Client(server)
        kept, dropped = staying.submit("a", greedy(12, processor_args=SLOW.processor_args)), leaving.submit("a", SLOW)
        leaving.close(drain=False)
        assert dropped.result(timeout=0).choices[0].finish_reason == "cancelled"
        with pytest.raises(Unavailable, match="closed"):
            leaving.submit("a")
        assert staying.status().workers == pool.status().workers
    assert kept.result(timeout=0).choices[0].finish_reason == "length"


def test_a_server_that_goes_away_ends_the_stream_with_an_error(pool):
    with serving(pool) as service:
        client = Client(address := service.address)
        handle = client.submit("a", SLOW)
        next(iter(handle))
    result = handle.result(timeout=30)
    assert result.error.code == "unavailable" and result.choices[0].token_ids
    with client, pytest.raises(Unavailable, match=address):
        client.submit("a")


def test_a_taken_port_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ShardstepError, match="already in use"):
        ListenConfig(*taken.getsockname()).check()


def test_the_client_loads_neither_torch_nor_ray(server):
    script = f"""
import sys
from shardstep import Client, Sampling
with Client("{server}") as client:
    print(client.generate(["a"], Sampling(max_tokens=3, ignore_eos=True))[0].usage.completion_tokens)
print([name for name in ("torch", "ray", "transformers") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3\n[]\n"
