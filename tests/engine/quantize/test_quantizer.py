"""Quantised values are near the weights, and the same however a matrix is cut or wherever its scales come from."""

import os
import resource
import signal
from dataclasses import replace

import pytest
import torch

from shardstep.engine.quantize import quantizer
from shardstep.engine.quantize.quantizer import Quantizer
from shardstep.engine.quantize.saved_scales import SavedScales
from shardstep.engine.spec.matrices import MatrixShare, Part
from support.gpu import DEVICE

WEIGHTS = (torch.randn(90, 301, generator=torch.Generator().manual_seed(0)) / 50).bfloat16()
every_code = pytest.mark.parametrize("code", ["int8", "int4"])


def values(code="int4", columns=range(90), inputs=range(301), weights=WEIGHTS, stack=None, **settings):
    def read(share):
        run = share.parts[0].columns
        return weights[run.start : run.stop : run.step, share.inputs.start : share.inputs.stop]

    share = replace(MatrixShare("up", 0, (Part("up", 90, columns),), 301, inputs), stack=stack)
    return Quantizer(**settings).quantize(share, code, read).expand()


def start(folder, **share):
    saved = SavedScales(folder)
    with saved.opened():
        return values(saved=saved, **share)


@pytest.fixture
def searches(monkeypatch):
    calls, search = [], quantizer.search_int4_scales
    monkeypatch.setattr(quantizer, "search_int4_scales", lambda groups: calls.append(len(groups)) or search(groups))
    return calls


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_int8_is_near_weights_of_any_size(size):
    error = values("int8", weights=WEIGHTS.float() * size) / size - WEIGHTS
    assert error.norm() / WEIGHTS.float().norm() < 0.0068


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_int4_beats_plain_rounding_and_keeps_each_groups_largest_weight(size):
    groups = WEIGHTS[:, :288].float().reshape(-1, 32)
    error = (values(weights=WEIGHTS.float() * size) / size)[:, :288].reshape(-1, 32) - groups
    largest = groups.abs().argmax(1, keepdim=True)
    scales = groups.gather(1, largest) / -8
    assert error.norm() < 0.99 * ((groups / scales).round().clamp(-8, 7) * scales - groups).norm()
    assert (error.gather(1, largest) / groups.gather(1, largest)).abs().mean() < 0.01


@every_code
def test_zeros_stay_zero_and_what_is_not_finite_stays_so(code):
    weights = WEIGHTS.clone()
    weights[0], weights[1, 5], weights[2, 300] = 0, torch.nan, torch.inf
    found = values(code, weights=weights)
    assert not found[0].any() and not found[1, 5].isfinite() and not found[2, 300].isfinite()
    assert torch.equal(found[3:], values(code)[3:])


@every_code
@pytest.mark.gpu
def test_values_do_not_depend_on_the_share_the_blocks_the_threads_or_the_device(code, monkeypatch):
    whole = values(code)
    assert torch.equal(values(code, weights=WEIGHTS.T.contiguous().T, device=DEVICE), whole)
    assert torch.equal(values(code, inputs=range(32), weights=WEIGHTS.float().T.contiguous().T), whole[:, :32])
    monkeypatch.setattr(quantizer, "_CPU_BLOCK_WEIGHTS", 2000)
    for columns, inputs in [(range(7, 8), range(301)), (range(1, 90, 2), range(64, 256)), (range(90), range(45, 131))]:
        found = values(code, columns, inputs, num_threads=64)
        assert torch.equal(found, whole[list(columns)][:, inputs.start : inputs.stop])


def test_a_later_start_pieces_its_scales_together_from_any_earlier_shares(tmp_path, searches):
    whole = values()
    start(tmp_path, columns=range(40))
    start(tmp_path, columns=range(40, 90), inputs=range(100))
    start(tmp_path, columns=range(40, 90), inputs=range(100, 301))
    searches.clear()
    assert torch.equal(start(tmp_path), whole)
    assert torch.equal(start(tmp_path, columns=range(30, 60), inputs=range(50, 200)), whole[30:60, 50:200])
    assert not searches and len(os.listdir(tmp_path)) == 3


def test_experts_and_interleaved_halves_do_not_take_each_others_scales(tmp_path):
    whole = values()
    start(tmp_path, columns=range(0, 90, 2), stack=(0, 2))
    assert torch.equal(start(tmp_path, columns=range(1, 90, 2), stack=(0, 2)), whole[1::2])
    assert torch.equal(start(tmp_path, columns=range(10, 50, 2), stack=(0, 2)), whole[10:50:2])
    assert torch.equal(start(tmp_path, columns=range(0, 90, 2), stack=(1, 2), weights=2 * WEIGHTS), 2 * whole[::2])


@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: data[:500] + b"\x7f" * 8 + data[508:]])
def test_a_broken_archive_is_rebuilt(tmp_path, searches, damage):
    whole = start(tmp_path)
    (archive,) = tmp_path.iterdir()
    archive.write_bytes(damage(archive.read_bytes()))
    for expected in (2, 2):
        assert torch.equal(start(tmp_path), whole) and len(searches) == expected


def test_a_folder_that_cannot_be_made_or_a_full_disk_fails_nothing(tmp_path):
    (tmp_path / "file").touch()
    assert torch.equal(start(tmp_path / "file" / "scales"), values())
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        found = start(tmp_path / "full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert torch.equal(found, values()) and not os.listdir(tmp_path / "full")


def test_a_load_that_fails_or_is_killed_leaves_nothing_for_good(tmp_path):
    for name in ("old.partial", "recent.partial"):
        (tmp_path / name).touch()
    os.utime(tmp_path / "old.partial", (0, 0))
    saved = SavedScales(tmp_path)
    with pytest.raises(KeyError), saved.opened():
        values(saved=saved)
        raise KeyError
    assert os.listdir(tmp_path) == ["recent.partial"]
