"""Ray itself dies. Each script has a Ray of its own, and fails its tests if Ray ends its process."""

import tempfile

import pytest

from support.clusters import local_cluster, run_script

pytestmark = pytest.mark.slow

IMPATIENT = {"RAY_gcs_rpc_server_reconnect_timeout_s": "3"}
"""After this long without a GCS, Ray ends a process. The default is 60 s."""
RECOVERED = {"agree": [True, True], "state": "serving", "old processes": []}
VICTIMS = ["raylet", "gcs during a restart"]


def kill_embedded(model, *victims):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Short enough for Ray's sockets.
        return run_script("ray_deaths.py", model, "embedded", *victims, TMPDIR=folder, **IMPATIENT)


@pytest.fixture(scope="module")
def found(tiny):
    return kill_embedded(tiny("llama"), *VICTIMS)


@pytest.mark.parametrize("victim", VICTIMS)
def test_streams_go_on_with_the_same_bits_on_a_new_embedded_ray(found, victim):
    assert found[victim] == RECOVERED


def test_streams_outlive_every_other_process_of_an_embedded_ray(tiny):
    found = kill_embedded(tiny("llama"), "gcs", "head", "agent")
    assert found["gcs"] == found["head"] == found["agent"] == RECOVERED


def test_without_restarts_streams_end_as_unavailable_and_a_new_pool_works(found):
    assert found["without restarts"] == "unavailable" and found["new pool agrees"]


def test_a_dead_ray_leaves_no_process_or_folder(found):
    assert found["left"] == [[], []]


def test_the_loss_of_a_joined_cluster_fails_the_pool_and_spares_the_process(tiny, tmp_path):
    with local_cluster(tmp_path, "--nodes", "1", **IMPATIENT) as cluster:
        found = cluster.run("ray_deaths.py", tiny("llama"), "joined", cluster.pid)
    assert (found["code"], found["state"]) == ("unavailable", "failed")
    assert "has lost the Ray cluster" in found["refusal"]
