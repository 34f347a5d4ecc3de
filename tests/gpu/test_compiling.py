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


def launched_kernels():
    sources = [path.read_text() for path in Path(kernels.__file__).parent.glob("*/*.py")]
    return {name for text in sources for name in re.findall(r"^ +(_[a-z_]+)\[", text, re.MULTILINE)}


@pytest.mark.parametrize("target", ["sm80", "sm90", "gfx942"])
def test_every_kernel_compiles_within_the_shared_memory(target):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}

    def compile_for(dtype):
        command = [sys.executable, "-P", SCRIPT, target, dtype]
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    with ThreadPoolExecutor(2) as threads:
        for report in threads.map(compile_for, ["bfloat16", "float16"]):
            assert set(report["shared"]) == launched_kernels()
            assert 0 < max(report["shared"].values()) <= report["limit"]
