"""The files of infra/deploy say what the commands understand."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from shardstep.cluster.cli.flags import read_options
from shardstep.cluster.cli.main import commands

INFRA = Path(__file__).parents[2] / "infra"


def read(name):
    return (INFRA / "deploy" / name).read_text()


CLUSTER, SERVICE = yaml.safe_load_all(read("ray-cluster.yaml"))
JOB = yaml.safe_load(read("ray-job.yaml"))
DRIVER_POD = CLUSTER["spec"]["workerGroupSpecs"][0]["template"]
(DRIVER,) = DRIVER_POD["spec"]["containers"]


def parse(line):
    """The flags of the `shardstep` command that ends the line."""
    name, *arguments = shlex.split(line.rpartition("shardstep ")[2])
    return commands.commands[name].make_context(name, arguments).params


def test_the_image_serves_on_the_ports_that_it_exposes():
    instructions = dict(re.findall(r"^(CMD|EXPOSE) (.*)", read("Dockerfile"), re.MULTILINE))
    flags = parse(shlex.join(json.loads(instructions["CMD"])))
    assert (flags["host"], f"{flags['port']} {flags['http_port']}") == ("0.0.0.0", instructions["EXPOSE"])


def test_the_slurm_example_asks_for_a_gpu_a_rank():
    nodes, gpus, line = re.search(r"--nodes (\d+) --gpus-per-node (\d+) (.*)", read("slurm.sbatch")).groups()
    options = read_options(parse(line))
    assert options.tp * options.replicas == int(nodes) * int(gpus)


@pytest.mark.parametrize(
    ("spec", "line"),
    [(CLUSTER["spec"], DRIVER["args"][0]), (JOB["spec"]["rayClusterSpec"], JOB["spec"]["entrypoint"])],
    ids=["cluster", "job"],
)
def test_a_manifest_has_a_pod_for_each_replica_and_the_pinned_ray(spec, line):
    options, ranks = read_options(parse(line)), spec["workerGroupSpecs"][-1]
    limits = ranks["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert (options.tp, options.replicas) == (int(limits["nvidia.com/gpu"]), ranks["replicas"])
    assert f"ray=={spec['rayVersion']}" in (INFRA / "constraints.txt").read_text().split()


def test_the_probes_and_the_service_reach_the_driver():
    flags = parse(DRIVER["args"][0])
    ports = {"grpc": flags["port"], "http": flags["http_port"]}
    assert {port["name"]: port["containerPort"] for port in DRIVER["ports"]} == ports
    assert {port["name"]: port["port"] for port in SERVICE["spec"]["ports"]} == ports
    assert DRIVER_POD["metadata"]["labels"].items() <= SERVICE["spec"]["selector"].items()
    assert DRIVER["startupProbe"]["grpc"] == DRIVER["readinessProbe"]["grpc"] == {"port": flags["port"]}
    assert DRIVER["livenessProbe"]["httpGet"] == {"path": "/metrics", "port": "http"}
    assert DRIVER_POD["spec"]["terminationGracePeriodSeconds"] > flags["drain_timeout"]
