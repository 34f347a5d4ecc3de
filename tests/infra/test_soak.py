import json
import sys

import pytest

import soak


@pytest.mark.usefixtures("ray_runtime")
@pytest.mark.slow
def test_a_short_soak_loses_nothing(tiny, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["soak", "--model", tiny("llama"), "--tp", "1", "--streams", "150", "--kills", "1"]
    )
    soak.main()
    report = json.loads(capsys.readouterr().out)
    assert (report["differing"], report["restarts"], report["after"]["pages_in_use"]) == (0, 1, 0)
    assert (
        report["cancelled"] > 0
        and report["after"]["driver_python_threads"] <= report["before"]["driver_python_threads"]
    )
