import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from shardstep.cluster.replicas.layout import PoolLayout
from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.native.build import VARIANTS, BuildError, build
from shardstep.engine.system.device import CPU
from shardstep.worker.backend import choose_backend
from support.ranks import make_config, running_group


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instructions")
@pytest.mark.parametrize(
    ("name", "instructions"),
    [
        ("avx512_bf16", ["vdpbf16ps", "vpdpbusd %zmm"]),
        ("avx512_vnni", ["vfmadd231ps %zmm", "vpdpbusd %zmm"]),
        ("avx512", ["vfmadd231ps %zmm", "vpmaddubsw %zmm"]),
        ("avx_vnni", ["vfmadd231ps %ymm", "{vex} vpdpbusd %ymm"]),
        ("avx2", ["vfmadd231ps %ymm", "vpmaddubsw %ymm"]),
    ],
)
def test_each_variant_compiles_to_its_own_instructions(name, instructions):
    (variant,) = (variant for variant in VARIANTS if variant.name == name)
    listing = subprocess.run(["objdump", "-d", build(variant)], capture_output=True, text=True, check=True).stdout
    assert [instruction for instruction in instructions if instruction not in listing] == []


@pytest.fixture
def fake_compiler(tmp_path, monkeypatch):
    def install(body):
        script = tmp_path / "compiler"
        script.write_text(f'#!/bin/bash\n[[ "$*" == *--version ]] && exit\n{body}\n')
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    return install


def test_ranks_that_start_together_build_once(tmp_path, fake_compiler):
    fake_compiler(f'echo run >> {tmp_path}/runs; sleep 0.3; echo library > "${{@: -1}}"')
    with ThreadPoolExecutor(4) as threads:
        (library,) = set(threads.map(build, [VARIANTS[-1]] * 4))
    assert library.read_text() == "library\n"
    assert (tmp_path / "runs").read_text() == "run\n"


@pytest.mark.parametrize("damaged", ["", "libr", "librarz\n"])
def test_a_damaged_library_is_built_again(fake_compiler, damaged):
    fake_compiler('echo library > "${@: -1}"')
    build(VARIANTS[-1]).write_text(damaged)
    assert build(VARIANTS[-1]).read_text() == "library\n"


def test_a_failed_build_names_the_compilers_error(fake_compiler):
    fake_compiler("echo 'a note' >&2; echo 'error: no such flag' >&2; exit 1")
    with pytest.raises(BuildError, match="failed: error: no such flag"):
        build(VARIANTS[-1])


def test_a_compiler_that_lacks_the_best_variant_builds_the_next(tiny, monkeypatch):
    unknown = replace(VARIANTS[-1], features=("no-such-instructions",))
    monkeypatch.setattr("shardstep.engine.kernels.native.build.runnable_variants", lambda: [unknown, VARIANTS[-1]])
    backend = choose_backend(make_config(tiny("llama")), CPU, 1)
    assert (backend.name, backend.passed_over) == ("native (portable)", ())


def test_without_a_compiler_plain_torch_stands_in_with_a_warning(tiny, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with running_group(tiny("llama")) as group:
        shard = group.ranks[0].shard
        PoolLayout(None, shard.config, None, 1, 256, chooses_step_size=False).note_inspection([shard.inspect()])
    assert group.ready[0].kernels == "sdpa"
    assert "no C++ compiler" in caplog.text and "slower" in caplog.text
    with pytest.raises(EngineError, match=r"no C\+\+ compiler"):
        choose_backend(make_config(tiny("llama"), attention="native"), CPU, 1)
