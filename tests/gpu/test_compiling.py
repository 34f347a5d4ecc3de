"""Every Triton kernel builds for GPUs that are not here."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shardstep.engine import kernels

SCRIPT = Path(__file__).parents[1] / "support" / "compile_kernels.py"
TARGETS = {"sm80": False, "sm90": True, "sm100": True, "gfx942": False}  # Whether each has FP8 tensor cores.


def launched_kernels():
    sources = [path.read_text() for path in Path(kernels.__file__).parent.glob("*/*.py")]
    return {name for text in sources for name in re.findall(r"^ +(_[a-z_]+)\[", text, re.MULTILINE)}


@pytest.mark.slow
def test_every_kernel_compiles_in_bf16_and_fp16_within_the_shared_memory():
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}

    def compile_for(target):
        return json.loads(subprocess.check_output([sys.executable, "-P", SCRIPT, target], env=environment))

    with ThreadPoolExecutor(len(TARGETS)) as threads:
        for target, report in zip(TARGETS, threads.map(compile_for, TARGETS), strict=True):
            assert launched_kernels() - set(report["shared"]) == (set() if TARGETS[target] else {"_quantize_inputs"})
            assert 0 < max(report["shared"].values()) <= report["limit"]
