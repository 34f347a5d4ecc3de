"""The commands as processes, each with an embedded Ray of its own unless it says otherwise."""

import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import psutil
import pytest
import ray
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shardstep import Client, Unavailable
from shardstep.cluster.cli import main as cli
from shardstep.cluster.models.files import ModelFiles
from support.models import SMOL
from support.pools import SLOW, greedy, plain_environment, wait_until

SHARDSTEP = str(Path(sys.executable).with_name("shardstep"))
PRIVATE_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "--"]


@contextmanager
def command(*arguments, environment=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(
        [SHARDSTEP, *map(str, arguments)], env=environment or plain_environment(), **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def served(model, *extra, environment=None):
    flags = [model, "--tp", 2, "--port", 0, "--logits-processors", "support.processors:slow"]
    with command("serve", *flags, *extra, environment=environment) as process:
        process.start_log = ""
        for line in process.stderr:
            process.start_log += line
            if "Serving on" in line:
                break
        address = line.split()[-1]
        with Client(address) as client:
            yield process, client, address


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_generate_streams_a_chat_answer_and_tries_no_address_but_loopback(tmp_path):
    tracing = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=connect,bind", f"--output={tmp_path}/trace"]
    if subprocess.run([*PRIVATE_NETWORK, *tracing, "true"], capture_output=True, check=False).returncode:
        pytest.skip("cannot trace in a network namespace")
    ModelFiles(SMOL, None, False).fetch_weights()
    arguments = ["generate", "What is the capital of France?", "--chat", "--tp", "2", "--temperature", "0"]
    program, environment = [*PRIVATE_NETWORK, *tracing, SHARDSTEP, *arguments], plain_environment(HF_HUB_OFFLINE="1")
    done = subprocess.run(program, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "The capital of France is Paris.\n")
    assert done.stderr == f"shardstep: No --model is given, so using {SMOL}.\n"
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"(.*?)"', (tmp_path / "trace").read_text())
    assert addresses and set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_serve_listens_on_loopback_only_and_drains_on_sigterm(tiny):
    with served(tiny("llama")) as (process, client, address), grpc.insecure_channel(address) as channel:
        phases = re.findall(r"Phase ([\w-]+), ", process.start_log)
        assert (phases[0], phases[-1]) == ("config", "warm-up") and "load" in phases
        assert re.search(r"context of 256 tokens.*rank 1: process \d+ .* [KM]iB of weights", process.start_log, re.S)
        family = descendants(process)
        sockets = [
            each
            for member in [psutil.Process(process.pid), *family]
            if is_alive(member)
            for each in member.net_connections()
        ]
        hosts = [ipaddress.ip_address(each.laddr.ip) for each in sockets]
        assert len(hosts) > 5 and all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)
        for worker in client.status().workers:
            libraries = Path(f"/proc/{worker.pid}/maps").read_text()
            assert "libtorch" in libraries and "/tokenizers/" not in libraries
        handle = client.submit("a", greedy(60, processor_args=SLOW.processor_args))
        process.terminate()
        health = health_pb2_grpc.HealthStub(channel)
        wait_until(
            lambda: health.Check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.NOT_SERVING
        )
        with pytest.raises(Unavailable, match="draining"):
            client.submit("a")
        assert handle.result().choices[0].finish_reason == "length"
        assert process.wait(30) == 0
        assert re.search("gRPC Generate status=OK .* completion_tokens=60", process.stderr.read())
        assert not any(map(is_alive, family))


@pytest.mark.slow
@pytest.mark.parametrize(("grace", "num_signals"), [(0.5, 1), (3600, 2)])
def test_what_a_drain_leaves_ends_with_a_status_that_says_to_retry(tiny, grace, num_signals):
    with served(tiny("llama"), "--tp", 1, "--drain-timeout", grace) as (process, client, _):
        handle = client.submit("a", SLOW)
        process.terminate()
        if num_signals == 2:
            wait_until(lambda: client.status().state == "draining")
            process.terminate()
        result = handle.result()
        assert result.error.code == "unavailable" and "Retry" in result.error.message
        assert process.wait(30) == 0


@pytest.mark.slow
def test_ctrl_c_ends_what_a_server_has_open_and_exits_with_130(tiny):
    with served(tiny("llama"), "--tp", 1) as (process, client, _):
        handle = client.submit("a", SLOW)
        os.killpg(process.pid, signal.SIGINT)
        assert handle.result().error.code == "unavailable"
        assert process.wait(30) == 130


@pytest.mark.slow
def test_serve_exits_with_an_error_when_its_pool_fails(tiny):
    with served(tiny("llama"), "--max-restarts", 0) as (process, client, _):
        handle = client.submit("a", SLOW)
        os.kill(client.status().workers[1].pid, signal.SIGKILL)
        assert "Rank 1 died" in handle.result().error.message
        assert process.wait(30) == 1


@pytest.mark.slow
@pytest.mark.parametrize("joins_a_cluster", [False, True])
def test_killing_the_driver_leaves_no_worker_placement_group_shared_memory_or_port(tiny, ray_runtime, joins_a_cluster):
    def num_groups():
        return sum(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values())

    groups, shared = num_groups(), set(os.listdir("/dev/shm"))
    joining = os.environ | plain_environment(RAY_ADDRESS=ray.get_runtime_context().gcs_address)
    tp = ["--tp", 1] if joins_a_cluster else []  # The tests' own pools have a part of one CPU.
    with served(tiny("llama"), *tp, environment=joining if joins_a_cluster else None) as (process, client, _):
        assert num_groups() == groups + joins_a_cluster
        handle = client.submit("a", SLOW)
        family = descendants(process) + [psutil.Process(worker.pid) for worker in client.status().workers]
        process.kill()
        wait_until(lambda: not any(map(is_alive, family)) and num_groups() == groups, seconds=15)
        assert handle.result().error.code == "unavailable"
        assert set(os.listdir("/dev/shm")) <= shared
        with pytest.raises(Unavailable, match="refused"):
            client.status()


@pytest.mark.slow
def test_the_wait_for_room_on_a_cluster_is_bounded(tiny, ray_runtime):
    joining = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    total = int(ray.cluster_resources()["CPU"])
    taken = ray.util.placement_group([{"CPU": 1}] * (total - 1) or [{"CPU": 0.5}])
    try:
        with command(
            "generate", "a", "--model", tiny("llama"), "--tp", 2, "--placement-timeout", 1, environment=joining
        ) as process:
            assert process.wait(120) == 1
            assert "no room within 1 s: tp=2 needs 2 CPUs" in process.stderr.read()
    finally:
        ray.util.remove_placement_group(taken)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["starting", "generating"])
def test_ctrl_c_leaves_no_process_behind(tiny, moment):
    slow = ["--logits-processors", "support.processors:slow", "--processor-args", json.dumps(SLOW.processor_args)]
    with command("generate", "a", "--model", tiny("llama"), "--tp", 2, "--ignore-eos", *slow) as process:
        if moment == "starting":
            wait_until(lambda: len(descendants(process)) > 1)
        else:
            process.stdout.read(1)
        family = descendants(process)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
        assert not any(map(is_alive, family))
        assert "Traceback" not in process.stderr.read()


@pytest.mark.slow
def test_shutting_ray_down_under_a_pool_fails_it_and_starts_no_other_ray(tiny):
    script = f"""
import time
from shardstep import Pool
with Pool("{tiny("llama")}") as pool:
    import ray
    ray.shutdown()
    while pool.status().state == "serving":
        time.sleep(0.1)
print(pool.status().state, ray.is_initialized())
"""
    # Only where a Ray that did start by itself could reach nothing.
    if subprocess.run([*PRIVATE_NETWORK, "true"], capture_output=True, check=False).returncode:
        pytest.skip("cannot make a network namespace")
    program = [*PRIVATE_NETWORK, sys.executable, "-c", script]
    assert subprocess.check_output(program, env=plain_environment(), text=True, timeout=120) == "failed False\n"


def test_a_wrong_model_name_gets_one_line():
    with command(
        "generate", "a", "--model", "nobody/no-model", environment=plain_environment(HF_HUB_OFFLINE="1")
    ) as process:
        output, errors = process.communicate()
    assert (process.returncode, output) == (1, "")
    assert errors.startswith("shardstep: error: Cannot find the model nobody/no-model") and errors.count("\n") == 1


@pytest.mark.slow
def test_batch_runs_on_a_pool_of_its_own(tiny, tmp_path, pool):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\nnull\n')
    flags = ["--model", tiny("llama"), "--max-tokens", 5, "--temperature", 0, "--ignore-eos"]
    with command("batch", tmp_path / "in.jsonl", tmp_path / "out.jsonl", *flags) as process:
        assert process.wait(120) == 3
        assert "Wrote 2 rows" in process.stderr.read()
    first = json.loads((tmp_path / "out.jsonl").read_bytes().splitlines()[0])
    assert first["choices"] == [vars(pool.submit("a", greedy(5)).result().choices[0])]


def test_generate_and_status_can_ask_a_server(server, pool, capsys):
    assert (
        cli.run(["generate", "a", "--server", server, "--max-tokens", "9", "--temperature", "0", "--ignore-eos"]) == 0
    )
    assert capsys.readouterr().out == pool.submit("a", greedy(9)).result().choices[0].text + "\n"
    assert cli.run(["status", "--server", server, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["workers"] == [vars(worker) for worker in pool.status().workers]
    assert cli.run(["status", "--server", server]) == 0
    assert "serving" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    [
        ["generate"],
        ["generate", ""],
        ["generate", "a", "--tp", "0"],
        ["generate", "a", "--exact", "--attention", "sdpa"],
        ["generate", "a", "--exact", "--compile"],
        ["generate", "a", "--device", "cpu", "--cuda-graphs"],
        ["generate", "a", "--top-p", "2"],
        ["generate", "a", "--logit-bias", "{"],
        ["generate", "a", "--server", "127.0.0.1:1", "--tp", "2"],
    ],
)
def test_wrong_usage_exits_with_2_before_anything_starts(arguments):
    assert cli.run(arguments) == 2
