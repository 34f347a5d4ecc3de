"""Keys and TLS, on gRPC and HTTP alike."""

import logging
import ssl
from types import SimpleNamespace

import grpc
import httpx2
import openai
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shardstep import Client, Unavailable
from shardstep.cluster.cli import main as cli
from shardstep.cluster.serve.common.keys import Keys
from shardstep.cluster.serve.common.listen_config import ListenConfig
from shardstep.cluster.transport.tls import Tls
from shardstep.proto.v1 import generation_pb2 as pb
from shardstep.proto.v1.generation_pb2_grpc import GenerationStub
from support.clients import openai_client, scrape
from support.models import random_ids
from support.pools import SLOW, greedy, is_empty, serving, wait_until


@pytest.fixture(scope="module")
def locked(pool):
    with serving(pool, keys=Keys(["key-one", "key-two"])) as service:
        yield service


@pytest.fixture
def owners(locked):
    with Client(locked.address, api_key="key-one") as one, Client(locked.address, api_key="key-two") as two:
        yield one, two


@pytest.mark.parametrize("header", [None, "Bearer key-on", "Bearer key-one1", "Basic key-one", "key-one", "Bearer"])
def test_every_call_but_health_and_metrics_needs_a_key(locked, header):
    headers = {"authorization": header} if header else {}
    with grpc.insecure_channel(locked.address) as channel:
        for method in pb.DESCRIPTOR.services_by_name["Generation"].methods:
            request = getattr(pb, method.input_type.name)()
            with pytest.raises(grpc.RpcError) as caught:
                list(getattr(GenerationStub(channel), method.name)(request, metadata=[*headers.items()]))
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
    with httpx2.Client(base_url=locked.http_url, headers=headers, trust_env=False) as http:
        assert {http.post(f"/v1/{route}", json={}).status_code for route in ("completions", "chat/completions")} == {
            401
        }
        assert [http.get(route).status_code for route in ("/v1/models", "/health", "/metrics")] == [401, 200, 200]


def test_clients_name_a_refused_key_and_read_one_from_the_environment(locked, monkeypatch):
    with Client(locked.address) as client, pytest.raises(Unavailable, match="API key"):
        client.generate(["a"])
    with pytest.raises(openai.AuthenticationError):
        openai_client(locked, "wrong").models.list()
    monkeypatch.setenv("SHARDSTEP_API_KEY", "key-two")
    assert cli.run(["status", "--server", locked.address]) == 0


def test_a_key_cannot_cancel_or_release_what_is_anothers(locked, owners, pool):
    one, two = owners
    running = one.submit("a", SLOW, request_id="same")
    assert two.submit("a", greedy(1), request_id="same").result().error is None
    two._call(two._stub.Cancel, pb.CancelRequest(request_id="same"))
    two.submit("a", greedy(2)).result()
    assert not running.done()
    running.cancel()
    one.submit("held", greedy(1), request_id="held", hold=60).result()
    two.release("held")
    two.submit("a", greedy(2)).result()
    assert pool.status().pages_in_use > 0
    one.release("held")
    wait_until(lambda: is_empty(pool))


def test_a_key_hits_only_its_own_prefixes_by_either_route(locked, owners):
    (one, two), prompt = owners, random_ids(41, seed=77)
    assert [each.submit(prompt, greedy(1)).result().usage.cached_tokens for each in (one, two, one)] == [0, 0, 40]
    prompt[20] += 1
    usage = openai_client(locked, "key-two").completions.create(model="", prompt=prompt, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == 20
    assert one.submit(prompt, greedy(1)).result().usage.cached_tokens == 20


def test_no_prompt_or_key_reaches_a_log_or_a_metric(locked, owners, caplog):
    caplog.set_level(logging.DEBUG, "shardstep")
    owners[0].generate(["secret", "secret" * 99], greedy(2))
    openai_client(locked, "key-two").completions.create(model="", prompt="secret", user="secret")
    with pytest.raises(openai.AuthenticationError):
        openai_client(locked, "key-secret").models.list()
    figures = scrape(locked)
    assert figures["refusals_total unauthenticated"] >= 1
    assert not any(word in caplog.text + str(figures) for word in ("secret", "key-"))


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority, files = tmp_path_factory.mktemp("tls"), trustme.CA(), {}
    for name, issuer in (("server", authority), ("client", authority), ("stranger", trustme.CA())):
        files[name] = str(folder / f"{name}.pem"), str(folder / f"{name}.key")
        issued = issuer.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(files[name][0])
        issued.private_key_pem.write_to_path(files[name][1])
    authority.cert_pem.write_to_path(folder / "ca.pem")
    return SimpleNamespace(ca=str(folder / "ca.pem"), **files)


def gets_in(service, ca, cert=None, key=None):
    """By gRPC and by HTTP."""
    context, found = ssl.create_default_context(cafile=ca), []
    if cert:
        context.load_cert_chain(cert, key)
    with Client(service.address, tls_ca=ca, tls_cert=cert, tls_key=key) as client:
        for call in (client.status, openai_client(service, verify=context).models.list):
            try:
                found.append(bool(call()))
            except (Unavailable, openai.APIConnectionError):
                found.append(False)
    return found


@pytest.mark.parametrize("is_mutual", [False, True])
def test_tls_lets_in_whom_it_should(pool, pems, is_mutual):
    with serving(pool, tls=Tls.checked(*pems.server, pems.ca if is_mutual else None)) as service:
        assert gets_in(service, pems.ca, *pems.client) == [True, True]
        assert gets_in(service, pems.ca) == gets_in(service, pems.ca, *pems.stranger) == [not is_mutual] * 2
        assert gets_in(service, None) == [False, False]
        with Client(service.address) as plain, pytest.raises(Unavailable, match="agree on TLS"):
            plain.status()
        flags = ["--tls-ca", pems.ca, "--tls-cert", pems.client[0], "--tls-key", pems.client[1]]
        assert cli.run(["status", "--server", service.address, *flags]) == 0


def test_bad_tls_files_are_refused_before_anything_starts(pems, caplog):
    for flags, cause in [
        (["--tls-cert", pems.server[0]], "together"),
        (["--tls-cert", pems.server[0], "--tls-key", pems.client[1]], "key values mismatch"),
        (["--tls-client-ca", pems.ca], "needs --tls-cert"),
    ]:
        assert cli.run(["serve", *flags]) == 2 and cause in caplog.text


def test_a_server_that_stands_open_is_warned_of(pems, monkeypatch):
    """No socket is opened beyond loopback here: the listener only says that it is."""

    class Listener(SimpleNamespace):
        __enter__, __exit__ = (lambda self: self), (lambda *_: None)

    assert ListenConfig().check() is None
    monkeypatch.setattr(ListenConfig, "listen", lambda self, port: Listener(getsockname=lambda: (self.host, port)))
    assert "without API keys" in ListenConfig("0.0.0.0", tls=Tls(*pems.server)).check()
    assert "without TLS" in ListenConfig("0.0.0.0", keys=Keys(["a"])).check()
    assert ListenConfig("0.0.0.0", tls=Tls(*pems.server, pems.ca)).check() is None
