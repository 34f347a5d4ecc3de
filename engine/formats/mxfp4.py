"""MXFP4 as gpt-oss has it. Only the experts are quantised, and one tensor holds all those of a layer."""

from shardstep.engine.errors import EngineError
from shardstep.engine.formats.settings import Settings
from shardstep.engine.formats.tensors import StoredTensors, widen_scales
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.quantization import Quantization, Scheme

_GROUP = 32


def describe(_: Settings) -> Quantization:
    return Quantization("mxfp4", patterns=((r".*\.experts\.(gate_up|down)_proj$", Scheme("mxfp4", "e2m1", _GROUP)),))


def read(tensors: StoredTensors, scheme: Scheme) -> Quantized:
    if tensors.stack is None:
        raise EngineError(f"{tensors.name} is in MXFP4, which is read only for experts that share a tensor.")
    expert, count = tensors.stack
    shape = (count, tensors.width, tensors.count_groups(scheme))
    codes = tensors.whole("_blocks", ["U8"], (*shape, _GROUP // 2))[expert, tensors.own].flatten(1)
    return tensors.quantized(scheme, codes, widen_scales(tensors.whole("_scales", ["U8"], shape)[expert, tensors.own]))
