"""The quantised checkpoints that tests/engine/formats/write_checkpoints.py has written."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from support.models import edit_json

CHECKPOINTS = Path(__file__).parent.parent / "engine" / "formats" / "checkpoints"
CASES = sorted(path.name for path in CHECKPOINTS.glob("*"))
PROMPT = [5, 63, 17, 0, 41, 33, 22, 9]
"""Each folder's logits.expected is for these tokens."""


def changed_copy(case, folder, settings=None, tensors=lambda stored: None, **config):
    """`settings` has new values by their dotted path in quantization_config. `tensors` changes a dict in place."""
    shutil.copytree(CHECKPOINTS / case, folder, dirs_exist_ok=True)
    quantization = json.loads((folder / "config.json").read_text()).get("quantization_config")
    for path, value in (settings or {}).items():
        *outer, name = path.split(".")
        section = quantization
        for step in outer:
            section = section[step]
        section[name] = value
    edit_json(folder / "config.json", **{"quantization_config": quantization} | config)
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors(stored)
    save_file(stored, folder / "model.safetensors")
    return str(folder)
