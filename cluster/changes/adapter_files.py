"""Reading a PEFT adapter, from a folder or from the hub."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
from xxhash import xxh3_128_hexdigest

from shardstep.cluster.api.errors import InvalidRequest, ShardstepError, brief, describe
from shardstep.cluster.models.hub import fetch_snapshot

MAX_BYTES = 2 << 30
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class AdapterFiles(NamedTuple):
    config: dict[str, Any]
    weights: bytes
    """The whole safetensors file. The driver keeps it, so that it can give it to any rank that starts later."""

    @property
    def digest(self) -> str:
        return xxh3_128_hexdigest(json.dumps(self.config, sort_keys=True).encode() + self.weights)

    def list_shapes(self) -> dict[str, list[int]]:
        try:
            tensors = dict(safetensors.deserialize(self.weights))  # type: ignore[no-untyped-call]
        except safetensors.SafetensorError as error:
            raise InvalidRequest(f"The adapter's {_WEIGHTS} cannot be read: {describe(error)}", "path") from None
        for name, tensor in tensors.items():
            if tensor["dtype"] not in ("F32", "F16", "BF16"):
                raise InvalidRequest(
                    f"The adapter's tensor {brief(name, 200)} is {tensor['dtype']}, not floats.", "path"
                )
        return {name: tensor["shape"] for name, tensor in tensors.items()}


def read_adapter(source: str) -> AdapterFiles:
    folder, shown = Path(os.path.expanduser(source)), brief(source, 200)
    if not os.path.isdir(folder):
        if not _HUB_NAME.fullmatch(source):
            raise InvalidRequest(f"There is no folder {shown} on the pool's machine.", "path")
        try:
            folder = fetch_snapshot(source, None, [_CONFIG, _WEIGHTS])
        except ShardstepError as error:
            raise InvalidRequest(
                f"There is no folder {shown}, and no such adapter on the hub. {error}", "path"
            ) from None
    for name in (_CONFIG, _WEIGHTS):
        if not os.path.isfile(folder / name):
            raise InvalidRequest(f"{shown} has no {name}. An adapter is read only as PEFT saves it.", "path")
        if os.path.getsize(folder / name) > MAX_BYTES:
            raise InvalidRequest(f"The {name} of {shown} is larger than the limit of {MAX_BYTES >> 30} GiB.", "path")
    try:
        config, weights = json.loads((folder / _CONFIG).read_bytes()), (folder / _WEIGHTS).read_bytes()
    except OSError as error:
        raise InvalidRequest(f"Cannot read the files of {shown}: {describe(error)}", "path") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The {_CONFIG} of {shown} is not JSON: {describe(error)}", "path") from None
    if not isinstance(config, dict):
        raise InvalidRequest(f"The {_CONFIG} of {shown} is not a JSON object.", "path")
    return AdapterFiles(config, weights)
