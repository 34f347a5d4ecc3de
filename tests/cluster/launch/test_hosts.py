"""A group across two network namespaces, where no loopback address can stand in for a node's own."""

import json
import os
import subprocess
import sys

import pytest

from shardstep import Sampling
from support import two_hosts
from support.pools import plain_environment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="only root may make namespaces")]


@pytest.fixture
def play(tiny, tmp_path):
    def run(scene):
        program = [sys.executable, "-P", two_hosts.__file__, scene.__name__, tiny("llama"), tmp_path]
        subprocess.run([*two_hosts.ISOLATE, *program], env=plain_environment(), check=True, timeout=500)
        return json.loads((tmp_path / "found.json").read_text())

    return run


def test_a_stream_across_two_hosts_outlives_one_that_loses_power(play, pool):
    found = play(two_hosts.lose_a_host)
    print(f"Noticed after {found['seconds_to_notice']:.1f} s, finished after {found['seconds_to_finish']:.1f} s.")
    assert found["seconds_to_notice"] < 12 and found["restarts"] == 1
    assert sorted(found["before"]) == ["192.0.2.1", "192.0.2.2"]
    assert sorted(found["after"]) == ["192.0.2.1", "192.0.2.3"]
    (expected,) = pool.submit("a", Sampling(max_tokens=40, ignore_eos=True, seed=1, logprobs=0)).result().choices
    for choice in (found["undisturbed"], found["disturbed"]):
        assert (choice["token_ids"], choice["logprobs"]) == (expected.token_ids, expected.logprobs)


def test_the_slurm_script_runs_a_batch_across_its_nodes(play, pool):
    rows = play(two_hosts.run_on_slurm)
    expected = pool.generate(["a", "b"], [Sampling(max_tokens=8, logprobs=0, seed=row["seed"]) for row in rows])
    assert [row["choices"][0]["logprobs"] for row in rows] == [result.choices[0].logprobs for result in expected]
