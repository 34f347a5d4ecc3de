"""Real jobs on a real Ray cluster: a head without CPUs, and two nodes with two each."""

import json
from pathlib import Path

import pytest

from shardstep import Sampling
from support.clusters import local_cluster
from support.pools import wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
NOTHING_LEFT = {"groups": ["REMOVED"], "actors": ["DEAD"], "rank lives": False}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


def test_a_batch_job_that_is_stopped_finishes_when_it_is_submitted_again(cluster, tiny, tmp_path, pool):
    (work := tmp_path / "work").mkdir()
    slow = {"processor_args": {"slow": {"seconds": 0.06}}}  # The job must outlast the start of `ray job stop`.
    (work / "in.jsonl").write_text("".join(json.dumps({"prompt": f"row {i}", **slow}) + "\n" for i in range(80)))
    output = tmp_path / "out.jsonl"
    flags = ["--model", tiny("llama"), "--tp", 2, "--replicas", 2, "--max-batch-requests", 1, "--max-tokens", 4]
    flags += ["--logits-processors", "support.processors:slow"]
    submit = ["--working-dir", work, "--", "shardstep", "batch", "in.jsonl", output, *flags]
    cluster.job("submit", "--no-wait", "--submission-id", "first", *submit).check_returncode()
    wait_until(lambda: output.exists() and output.stat().st_size, 120)
    cluster.job("stop", "first").check_returncode()
    num_kept = len(output.read_bytes().splitlines())
    again = cluster.job("submit", *submit)
    assert again.returncode == 0, again.stdout
    rows = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert [row["line"] for row in rows] == list(range(1, 81))
    assert 0 < num_kept <= int(again.stdout.partition(" reused")[0].rpartition("(")[2]) < 80
    expected = pool.generate(
        [f"row {i}" for i in range(80)], [Sampling(max_tokens=4, seed=row["seed"]) for row in rows]
    )
    assert [row["choices"] for row in rows] == [[vars(result.choices[0])] for result in expected]


def test_an_ignored_input_and_a_relative_output_are_explained(cluster, tmp_path):
    (tmp_path / ".gitignore").write_text("data.jsonl\n")
    for name in ("data.jsonl", "kept.jsonl"):
        (tmp_path / name).write_text('{"prompt": "a"}\n')
    both = f"shardstep batch data.jsonl {tmp_path}/out.jsonl; shardstep batch kept.jsonl out.jsonl"
    done = cluster.job("submit", "--working-dir", tmp_path, "--", "sh", "-c", both)
    assert done.returncode and "The upload leaves out what .gitignore" in done.stdout
    assert "out.jsonl would be written to Ray's temporary copy" in done.stdout


@pytest.fixture(scope="module")
def found(cluster, tiny, tmp_path_factory):
    report = tmp_path_factory.mktemp("job") / "report.json"
    script = ROOT / "tests/support/cluster_job.py"
    done = cluster.job("submit", "--", "python", "-P", script, tiny("llama"), report, cluster.nodes)
    assert done.returncode == 0, done.stdout
    return json.loads(report.read_text())


def test_a_group_spans_nodes_only_where_it_must(found):
    first, second, third, fourth = found["packed"]
    assert len(set(found["spanning"])) == 2 and first == second != third == fourth


def test_a_second_pool_shares_the_cluster_and_serves_with_the_replica_that_has_room(found):
    assert len(found["beside"]) == 1 and found["beside_agrees"]


def test_streams_leave_a_lost_node_and_its_replica_is_rebuilt_when_there_is_room(found):
    assert found["streams_agree"] == found["rebuilt_agrees"] == [True, True]
    assert found["after_loss"] == ["serving", found["packed"][:2]]
    assert found["rebuilt"][:2] == found["packed"][:2] and found["rebuilt"][2] not in found["packed"]


def test_pools_leave_the_cluster_as_they_found_it(found):
    assert found["left"] == [4, ["REMOVED"]]


@pytest.fixture(scope="module")
def abandoned(cluster, tiny):
    return cluster.run("abandoned_pools.py", tiny("llama"), cluster.nodes, "dropped", "exited")


@pytest.mark.parametrize("ending", ["dropped", "exited"])
def test_a_pool_whose_actor_ends_without_closing_it_gives_its_room_back(abandoned, ending):
    assert abandoned[ending] == NOTHING_LEFT


@pytest.mark.parametrize("ending", ["killed", "node lost"])
def test_a_pool_whose_actor_dies_gives_its_room_back(cluster, tiny, ending):
    assert cluster.run("abandoned_pools.py", tiny("llama"), cluster.nodes, ending) == {ending: NOTHING_LEFT}


def test_a_pool_in_an_actor_keeps_its_room_when_a_rank_dies(abandoned):
    before, after = abandoned["rank killed"]
    assert before == after and list(after.values()) == ["CREATED"]
