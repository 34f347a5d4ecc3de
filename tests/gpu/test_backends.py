"""Which kernels a rank takes, and why not the others."""

import sys
from types import SimpleNamespace

import pytest
import torch

from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.triton.tiles import Gpu
from shardstep.worker import backend
from support import models
from support.flash import STAND_INS
from support.ranks import make_config

FITTING = {"head_dim": 16}


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """On a GPU that is only described, with the named modules installed."""

    def run(installed=STAND_INS, gpu=(9, False), model=("llama", FITTING), **options):
        config = make_config(
            models.save(models.make_model(model[0], **model[1]), tmp_path), **{"dtype": "bfloat16"} | options
        )
        for name in (*STAND_INS, "kernels"):
            monkeypatch.setitem(sys.modules, name, installed.get(name))
        monkeypatch.setattr(backend, "describe_gpu", lambda _: gpu)
        monkeypatch.setattr(backend, "_check_triton", lambda *_: None)
        monkeypatch.setattr(backend, "_check", lambda *_: None)
        monkeypatch.setattr(Gpu, "of", lambda _: Gpu(1 << 16, 1))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
        return backend.choose_backend(config, torch.device("cuda", 0), 1)

    return run


@pytest.mark.parametrize(
    ("situation", "name", "page_size", "reason"),
    [
        ({}, "flash_attention_3", 16, ""),
        ({"gpu": (8, False)}, "flash_attention_2", 256, "does not run on compute capability 8"),
        ({"gpu": (9, True)}, "triton (GPU)", 16, "does not run on AMD GPUs"),
        ({"gpu": (8, False), "page_size": 32}, "triton (GPU)", 16, "a multiple of 256, not 32"),
        (
            {"gpu": (8, False), "model": ("llama", FITTING | {"max_position_embeddings": 1 << 17})},
            "triton (GPU)",
            16,
            "longest context",
        ),
        ({"installed": {}}, "triton (GPU)", 16, "flash_attn is not installed"),
        ({"dtype": "float32"}, "triton (GPU)", 16, "bfloat16 or float16, not float32"),
        ({"exact": True}, "triton (GPU)", 16, "exact=True"),
        ({"model": ("llama", {})}, "triton (GPU)", 16, "multiples of 8 up to 256, not 10"),
        ({"model": models.FAMILIES["gpt_oss"]}, "triton (GPU)", 16, "sinks"),
    ],
)
def test_auto_takes_the_fastest_that_fits_and_says_why(choose, situation, name, page_size, reason):
    chosen = choose(**situation)
    assert (chosen.name, chosen.kernels.page_size, chosen.is_exact) == (name, page_size, "exact" in situation)
    assert reason in " ".join(chosen.passed_over) and bool(chosen.passed_over) == bool(reason)


def test_a_prebuilt_flash_attention_is_fetched_only_when_it_is_named(choose):
    fetched = []

    def get_kernel(repo_id, *, revision=None, version=None):
        fetched.append(repo_id)
        if repo_id != "kernels-community/flash-attn2" or version is None:
            raise FileNotFoundError("no build for this system")
        return STAND_INS["flash_attn"]

    installed = {"kernels": SimpleNamespace(get_kernel=get_kernel)}
    assert choose(installed).name == "triton (GPU)" and not fetched
    assert choose(installed, attention="flash_attention_2").name == "flash_attention_2"
    with pytest.raises(EngineError, match="no build for this system"):
        choose(installed, attention="flash_attention_3")


@pytest.mark.parametrize(
    ("situation", "reason"),
    [
        ({"attention": "flash_attention_2", "page_size": 16}, "flash_attention_2 cannot be used: .* multiple of 256"),
        ({"attention": "flash_attention_3", "installed": {}}, "flash_attn_interface is not installed"),
        ({"attention": "sdpa", "exact": True}, "exact=True cannot hold"),
        ({"attention": "native"}, "for CPUs"),
    ],
)
def test_an_explicit_choice_that_cannot_work_is_refused(choose, situation, reason):
    with pytest.raises(EngineError, match=reason):
        choose(**situation)


@pytest.mark.parametrize(("attention", "reason"), [("triton", "TRITON_INTERPRET=1"), ("flash_attention_2", "a GPU")])
def test_gpu_kernels_are_refused_on_a_cpu(tmp_path, monkeypatch, attention, reason):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    folder = models.save(models.make_model("llama", **FITTING), tmp_path)
    with pytest.raises(EngineError, match=f"it needs .*{reason}"):
        backend.choose_backend(make_config(folder, attention=attention, dtype="bfloat16"), torch.device("cpu"), 1)
