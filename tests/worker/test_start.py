"""A rank proves its kernels before it loads, and the ranks agree on what they use."""

import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import torch

from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.native.kernels import NativeKernels
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.quantization import Quantization, Scheme
from shardstep.engine.step.kernel_check import KernelCheck
from shardstep.engine.system.device import CPU
from shardstep.worker import session, shard
from shardstep.worker.backend import choose_backend
from shardstep.worker.config import RankPlacement
from shardstep.worker.devices import open_device
from shardstep.worker.effort import count_effort
from support.models import random_ids
from support.ranks import assert_matches_reference, make_config, make_placements, running_group

GIB = 1 << 30


def spoil(monkeypatch, method, fault, out_index=2):
    """After the native op has run, `fault` gets the rows that it wrote."""
    bind = getattr(NativeKernels, method)

    def spoiled(self, *arguments, **named):
        op = bind(self, *arguments, **named)
        return lambda rows: (op(rows), fault(arguments[out_index][:rows]))

    monkeypatch.setattr(NativeKernels, method, spoiled)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("method", "out_index", "fault", "reason"),
    [
        ("linear", 2, lambda out: out[-1].mul_(1.1), "its matmul differs from plain torch's by"),
        ("expert_linear", 3, lambda out: out[-1, -1].zero_(), "its matmul for experts differs"),
        ("attention", 3, lambda out: out[0, 0].fill_(torch.nan), "its attention differs .* not finite"),
        ("attention", 3, lambda out: len(out) == 2 and out[1, :16].neg_(), "its attention differs .* of 2 rows"),
        ("attention", 3, lambda out: 1 / 0, r"it raised ZeroDivisionError \(division by zero\)"),
    ],
)
def test_a_faulty_backend_is_passed_over_or_refused(tiny, monkeypatch, dtype, method, out_index, fault, reason):
    auto, named = (make_config(tiny("gpt_oss"), dtype=dtype, attention=each) for each in ("auto", "native"))
    sound = choose_backend(auto, CPU, 1)
    assert sound.name.startswith("native") and sound.kernels.weight_bytes == 0
    spoil(monkeypatch, method, fault, out_index)
    with pytest.raises(EngineError, match=f"native cannot be used: {reason}") as raised:
        choose_backend(named, CPU, 1)
    chosen = choose_backend(auto, CPU, 1)
    assert (chosen.name, chosen.passed_over) == ("sdpa", (str(raised.value),))


@pytest.mark.parametrize(
    ("family", "feature"),
    [
        ("mistral", "window"),
        ("gemma2", "soft_cap"),
        ("gpt_oss", "sinks"),
        ("qwen3", "query_key_norms"),
        ("phi3", "rotation"),
    ],
)
def test_attention_that_ignores_a_feature_of_the_model_is_refused(tiny, monkeypatch, family, feature):
    bind = NativeKernels.attention

    def ignoring(self, qkv, layer, *rest):
        return bind(self, qkv, replace(layer, **{feature: None}), *rest)

    monkeypatch.setattr(NativeKernels, "attention", ignoring)
    with pytest.raises(EngineError, match="its attention differs"):
        choose_backend(make_config(tiny(family), attention="native", dtype="bfloat16"), CPU, 1)


@pytest.mark.parametrize(
    ("scheme", "lost"),
    [
        (Scheme("", "int4", 32, has_zeros=True), "zeros"),
        (Scheme("", "e2m1", 16), "factors"),
        (Scheme("", "e4m3", 128), "scales"),
        (Scheme("", "int8"), "scales"),
    ],
)
def test_the_check_covers_the_formats_of_a_quantised_checkpoint(tiny, monkeypatch, scheme, lost):
    config, pack = make_config(tiny("mixtral"), attention="native", dtype="bfloat16"), NativeKernels.pack
    config = replace(config, spec=replace(config.spec, quantization=Quantization("any", scheme)))
    choose_backend(config, CPU, 1)

    def losing(self, weight, *rest):
        if isinstance(weight, Quantized):
            weight = replace(weight, **{lost: weight.scales / 2 if lost == "scales" else None})
        return pack(self, weight, *rest)

    monkeypatch.setattr(NativeKernels, "pack", losing)
    with pytest.raises(EngineError, match=f"its {scheme.code} matmul differs"):
        choose_backend(config, CPU, 1)


@pytest.mark.parametrize(("quantize", "code"), [("int8", "int8"), ("int4", "int4"), ("int4", "int8")])
def test_the_check_covers_the_options_quantize_and_cache_dtype(tiny, monkeypatch, quantize, code):
    options = {"attention": "native", "dtype": "bfloat16", "quantize": quantize, "cache_dtype": "int8"}
    config, pack = make_config(tiny("gpt_oss"), **options), NativeKernels.pack
    choose_backend(config, CPU, 1)

    def halving(self, weight, *rest):
        is_spoiled = isinstance(weight, Quantized) and weight.code == code
        return pack(self, replace(weight, scales=weight.scales / 2) if is_spoiled else weight, *rest)

    monkeypatch.setattr(NativeKernels, "pack", halving)
    with pytest.raises(EngineError, match=f"its {code} matmul differs"):
        choose_backend(config, CPU, 1)


def test_all_ranks_pass_over_a_backend_that_is_wrong_on_one(tiny, monkeypatch):
    check = KernelCheck.run

    def wrong_on_rank_1(self, tp, rank, *rest):
        if rank == 1 and isinstance(self._kernels, NativeKernels):
            raise EngineError("planted")
        check(self, tp, rank, *rest)

    monkeypatch.setattr(KernelCheck, "run", wrong_on_rank_1)
    with running_group(tiny("llama"), tp=3) as group:
        outcomes = group.generate([prompt := random_ids(9, 0)], 4)
    assert_matches_reference(tiny("llama"), [prompt], outcomes)
    assert [rank.kernels for rank in group.ready] == ["sdpa"] * 3
    assert [rank.passed_over for rank in group.ready[:2]] == [
        ("native cannot be used on rank 1.",),
        ("native cannot be used: planted.",),
    ]


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    def fail(_):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", fail)
    with pytest.raises(EngineError, match=r"too old \(found version 11040\)\. Install a build for"):
        open_device(RankPlacement(0, "127.0.0.1", (0,), gpu=0))


@pytest.mark.parametrize(
    ("gib", "is_fast", "tokens"), [(80, True, 8192), (24, True, 4096), (16, True, 2048), (80, False, 2048)]
)
def test_a_gpus_step_follows_the_memory_that_the_weights_leave(tiny, monkeypatch, gib, is_fast, tokens):
    rank = shard.Shard(make_config(tiny("llama")), *make_placements(1))
    assert rank.inspect().step_tokens == 512
    monkeypatch.setattr(shard, "total_bytes", lambda _: gib * GIB)
    rank.device, rank.backend = torch.device("cuda", 0), type(rank.backend)("any", None, can_be_captured=is_fast)
    assert rank.inspect().step_tokens == tokens


def test_measuring_memory_captures_nothing_and_sets_the_graphs_memory_aside(tiny, monkeypatch):
    captured, reserved = [], iter([1 * GIB, 3 * GIB])
    with running_group(tiny("llama"), capture=lambda run: captured.append(run) or run, max_batch_tokens=8) as group:
        (rank,), num_graphs = group.ranks, len(captured)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: next(reserved))
    monkeypatch.setattr(session, "free_bytes", lambda _: 10 * GIB)
    free = rank._measure_free_gpu_memory(rank._layout, rank.shape.page_size, 0)
    assert len(captured) == num_graphs == 4 * 4  # Steps of 1, 2, 4 and 8 rows: mixed, decode, head and sampler.
    assert 7.4 * GIB < free < 7.5 * GIB


def test_a_restart_on_a_gpu_runs_its_trial_step_too_and_keeps_its_shape(tiny, monkeypatch):
    with running_group(tiny("llama")) as group:
        (rank,), trials = group.ranks, []
    monkeypatch.setattr(rank, "_measure_free_gpu_memory", lambda *_: trials.append(1) or 0)
    rank.shard.config, rank.shard.device = replace(rank.shard.config, shape=rank.shape), torch.device("cuda", 0)
    assert rank._agree_on_cache()[1] == rank.shape and len(trials) == 1


def test_a_running_compiler_is_effort_and_spinning_is_not():
    count_effort()
    before = count_effort()
    spinner = threading.Thread(target=sum, args=(range(10**6),))
    spinner.start()
    spinner.join()
    assert count_effort() == before
    work = "import os\nwhile os.times().user < 1.05: sum(range(10**5))\nprint(flush=True)\ninput()"
    with subprocess.Popen([sys.executable, "-S", "-c", work], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert count_effort() > before
        child.kill()
